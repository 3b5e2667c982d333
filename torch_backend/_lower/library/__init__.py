"""Library ops stay eager calls. This package chooses the form of each call, and the layout of its operands."""
