"""`python -m falsifier` is the `falsifier` command."""

from falsifier.cli import main

if __name__ == "__main__":
    main()
