"""`python -m aiocoll`."""

from aiocoll.cli import main

if __name__ == "__main__":
    main()
