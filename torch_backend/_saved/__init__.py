"""`save` and `load`. Loading a file that has kernels for this machine imports no stage of the compiler."""
