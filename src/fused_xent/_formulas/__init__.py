"""The losses in whole-array operations. `xp` is the namespace of NumPy, torch or JAX."""
