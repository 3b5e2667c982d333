"""Our ops: the public ones, those that keep torch's whole through AOTAutograd, and helpers that programs call."""
