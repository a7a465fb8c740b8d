"""In a clone, gives the top-level packages their installed names: `server/` is `thinkgate.server`.

This file is not installed. There, `setup.py` maps the folders into the namespace.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parent)]
