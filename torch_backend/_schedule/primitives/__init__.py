"""Primitives take a nest, and return one with the same meaning. Tactics are made of them.

A primitive names a loop by its axis, and changes every loop over that axis.
"""
