"""What a model holds: its modules, and which of its parameters get blocks."""
