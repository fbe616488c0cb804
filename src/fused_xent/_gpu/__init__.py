"""The array calls on a GPU, where memory, streams and kernels are those of the torch adapter."""
