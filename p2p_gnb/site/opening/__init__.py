"""What the members settle before any value is summed: their consent, and the census."""
