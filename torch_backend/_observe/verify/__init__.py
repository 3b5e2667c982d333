"""`options={"verify": True}`: hold each kernel to eager as the graph runs."""
