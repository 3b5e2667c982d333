"""Private: FX graphs in, callables out."""
