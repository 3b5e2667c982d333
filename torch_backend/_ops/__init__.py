"""Custom ops: the public ones, and those that keep torch's whole through AOTAutograd."""
