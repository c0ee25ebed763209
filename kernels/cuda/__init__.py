"""The CUDA sources, and their launcher."""
