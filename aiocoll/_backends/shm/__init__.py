"""The shared-memory backend."""
