"""What users call: connecting, communicators, channels, groups and work."""
