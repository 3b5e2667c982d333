"""Dynamo and AOTAutograd: from what `torch.compile` hands over to functional ATen graphs, and back to a callable."""
