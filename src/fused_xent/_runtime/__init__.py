"""The process around a call: threads, the floating-point mode and memory."""
