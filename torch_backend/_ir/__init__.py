"""Private: expressions, views, kernels, loop nests and programs."""
