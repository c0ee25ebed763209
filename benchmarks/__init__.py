"""Measurements of speed, memory and convergence. Run each with ``python -m`` from the root."""
