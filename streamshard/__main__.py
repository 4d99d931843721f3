"""`python -m streamshard`."""

import sys

from streamshard.cli import main

if __name__ == "__main__":
    sys.exit(main())
