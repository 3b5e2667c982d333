"""`python -m torch_backend library`: a saved model as a shared library that needs neither Python nor torch."""
