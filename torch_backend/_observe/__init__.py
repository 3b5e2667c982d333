"""Looking on as a graph compiles and runs: the log, the profiler and `verify`."""
