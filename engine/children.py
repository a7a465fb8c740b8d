"""How the engine's processes are started: the core's, and each worker rank's."""

from __future__ import annotations

import os
import socket
import sys


def child_command(module: str, channel: socket.socket) -> list[str]:
    return [sys.executable, "-P", "-m", module, str(channel.fileno())]


def child_environment() -> dict[str, str]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if "OMP_WAIT_POLICY" not in environment:
        # OpenMP's threads spin while they wait. Where another process holds a core, the default long spin
        # keeps the awaited thread from running. OpenMP reads this once, as torch loads.
        environment.setdefault("GOMP_SPINCOUNT", "3000")
    return environment
