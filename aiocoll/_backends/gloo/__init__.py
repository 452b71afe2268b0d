"""The Gloo backend."""
