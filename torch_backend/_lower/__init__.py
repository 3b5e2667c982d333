"""From an ATen graph to views and eager calls."""
