"""Benchmarks of restride beside eager and Inductor. Run `python -m benchmarks --help` in the checkout."""
