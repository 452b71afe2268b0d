"""Rendezvous and membership: small messages, never payload."""
