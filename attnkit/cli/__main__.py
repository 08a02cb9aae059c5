"""Lets `python -m attnkit.cli` stand for the attnkit command."""

from attnkit.cli import main

if __name__ == "__main__":
    main()
