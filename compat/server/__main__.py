"""Keeps `python -m server` working. With no `__init__.py` here, a user's own `server` module always wins."""

import sys

from thinkgate.server.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
