"""The native CPU library: its C++ sources, and the calls into it."""
