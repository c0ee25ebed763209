"""Observe a model's backward passes, and add their rows to the factors' sums."""
