"""What an optimizer tells of its run."""
