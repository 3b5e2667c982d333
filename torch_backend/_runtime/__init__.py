"""Private: building, caching, loading and launching kernels."""
