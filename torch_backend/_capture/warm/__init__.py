"""A graph that was seen before costs a file read: no AOTAutograd, lowering or scheduling."""
