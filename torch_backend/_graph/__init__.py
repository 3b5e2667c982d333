"""Passes over a whole graph: fusion, in-place updates, checks of eager results, and memory planning."""
