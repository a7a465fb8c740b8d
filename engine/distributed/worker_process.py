"""The driver's handle on a worker process. The ranks live and die together.

A collective that has lost a member can wait for ever, beyond the reach of an exception. So when a worker
dies, rank 0's whole process exits at once, and the supervisor starts them all again.
"""

from __future__ import annotations

import logging
import os
import socket
import subprocess
import threading

from thinkgate.engine import ipc
from thinkgate.engine.children import child_command, child_environment
from thinkgate.engine.config import StartupError

logger = logging.getLogger(__name__)


class WorkerProcess:
    def __init__(self, number: int) -> None:
        self._number = number
        self._terminated = False
        self._channel, theirs = socket.socketpair()
        self._answers = self._channel.makefile("rb")
        with theirs:
            self._process = subprocess.Popen(
                child_command("thinkgate.engine.distributed.worker", theirs),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
            )
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, message: bytes) -> None:
        self._channel.sendall(message)

    def await_answer(self) -> None:
        if (failure := ipc.read(self._answers)) is not None:
            raise StartupError(f"Tensor-parallel rank {self._number} could not start: {failure}")

    def terminate(self) -> None:
        self._terminated = True
        self._process.kill()
        self._process.communicate()
        self._answers.close()
        self._channel.close()

    def _watch(self) -> None:
        status = self._process.wait()
        if not self._terminated:
            logger.error(
                "Tensor-parallel rank %d died (status %d), so the engine stops.", self._number, status
            )
            os._exit(1)
