"""`python -m server` is the `thinkgate` command."""

import sys

from server.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
