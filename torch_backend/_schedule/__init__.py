"""Private: fusion, loop rewrites, tactics and memory planning."""
