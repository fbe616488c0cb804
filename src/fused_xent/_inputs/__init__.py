"""From what callers hold to the arrays that backends read and write."""
