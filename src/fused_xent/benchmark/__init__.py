"""`python -m fused_xent.benchmark`: checks and times the loss and its peers on given shapes."""
