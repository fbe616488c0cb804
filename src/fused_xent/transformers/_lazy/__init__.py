"""Logits that are a formula until something needs their values."""
