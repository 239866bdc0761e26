"""`python -m torchspecs`."""

from torchspecs.cli import main

if __name__ == "__main__":
    main()
