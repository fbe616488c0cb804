"""What to compute, as frozen values that check themselves."""
