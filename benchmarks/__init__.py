"""Measurements of speed, memory and convergence."""
