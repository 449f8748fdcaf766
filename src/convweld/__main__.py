"""`python -m convweld`."""

from convweld.cli import main

if __name__ == "__main__":
    main()
