"""The `aiocoll` command."""
