"""`max-autotune`: time other values of the compiler's choices on this machine, and keep the fastest."""
