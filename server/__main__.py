"""`python -m thinkgate.server` is the `thinkgate` command."""

import sys

from thinkgate.server.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
