"""The live update rules: the default, and the textbook's."""
