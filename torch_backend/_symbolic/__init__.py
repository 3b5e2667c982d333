"""Private: index arithmetic, and what ranges prove."""
