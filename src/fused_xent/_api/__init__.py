"""The array-level calls."""
