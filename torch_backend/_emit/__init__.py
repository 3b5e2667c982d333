"""Private: printing schedules as C++, CUDA and Python."""
