"""The backends, and what they share. None imports another."""
