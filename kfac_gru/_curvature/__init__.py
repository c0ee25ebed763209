"""From sums of rows to running averages, and from those to roots."""
