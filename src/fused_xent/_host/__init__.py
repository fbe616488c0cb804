"""The ways from a caller's arrays to a CPU backend, for the array calls and the adapters."""
