"""`python -m treadle`, which is the `treadle` command."""

from .config import main

if __name__ == "__main__":
    main()
