"""The engine's process: builds the core, then steps it for as long as the server is there.

Down the socket come the settings, then lists of requests and of ids to abort. Up go the start-up result,
then one report for each step that has something to say, and one as a heartbeat when none has. A step that
takes long has heartbeats too, for as long as its forward pass makes progress.
"""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import TYPE_CHECKING, BinaryIO

from thinkgate.engine import ipc
from thinkgate.engine.config import EngineConfig, KernelFailure, StartupError
from thinkgate.engine.outputs import Outputs
from thinkgate.engine.protocol import EngineCoreRequest, Stats

if TYPE_CHECKING:
    from thinkgate.engine.core.engine_core import EngineCore

_INBOX_SHARE = 0.25  # Of a step's time.
_MIN_INBOX_SECONDS = 0.005


def default_build(config: EngineConfig) -> EngineCore:
    """Stands for `build_core` in the server's process, which never imports torch."""
    from thinkgate.engine.startup.load import build_core

    return build_core(config)


class EngineCoreProc:
    def __init__(self, channel: socket.socket, heartbeat_seconds: float) -> None:
        self._channel = channel
        self._heartbeat_seconds = heartbeat_seconds
        self._last_sent = 0.0
        self._last_stats = Stats()
        self._sending = threading.Lock()
        self._core: EngineCore

    def listen(self, reader: BinaryIO) -> None:
        """On a thread of its own from the start, so that the process never outlives the server."""
        try:
            with suppress(EOFError, OSError):
                while True:
                    for message in ipc.read(reader):
                        requests = self._core.requests
                        handle = requests.add if isinstance(message, EngineCoreRequest) else requests.abort
                        requests.inbox.put(partial(handle, message))
        finally:
            # Its own group, with the ranks in it, and never a group that it was merely started in.
            with suppress(ProcessLookupError):
                os.killpg(os.getpid(), signal.SIGKILL)
            os._exit(1)

    def run(self, core: EngineCore) -> None:
        self._core = core
        # What start-up built lives for good. Collections that walked it would stall a step for milliseconds.
        gc.freeze()
        self._channel.sendall(ipc.encode(core.info))
        threading.Thread(target=self._report_progress, daemon=True).start()
        while True:
            started = time.perf_counter()
            if not core.step(self._send):
                with suppress(Empty):
                    core.requests.inbox.get(timeout=self._heartbeat_seconds)()
            self._drain_inbox(max(_INBOX_SHARE * (time.perf_counter() - started), _MIN_INBOX_SECONDS))

    def _drain_inbox(self, max_seconds: float) -> None:
        """What is left after `max_seconds` waits for the next step, so that no burst holds up the streams."""
        inbox, deadline = self._core.requests.inbox, time.perf_counter() + max_seconds
        while not inbox.empty() and time.perf_counter() < deadline:
            inbox.get()()

    def _send(self, outputs: Outputs, stats: Stats) -> None:
        now = time.monotonic()
        if outputs or stats != self._last_stats or now - self._last_sent >= self._heartbeat_seconds:
            with self._sending:
                self._last_sent = now
                self._last_stats = Stats(stats.running, stats.waiting, stats.kv_cache_usage)
                self._channel.sendall(ipc.encode((outputs, stats)))

    def _report_progress(self) -> None:
        progress = self._core.progress
        while True:
            before = progress.count
            time.sleep(self._heartbeat_seconds)
            with self._sending, suppress(OSError):
                if progress.count != before and time.monotonic() - self._last_sent >= self._heartbeat_seconds:
                    self._channel.sendall(ipc.encode((Outputs(), self._last_stats)))


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    reader = channel.makefile("rb")
    build, config = ipc.read(reader)
    process = EngineCoreProc(channel, min(config.stall_seconds / 4, 1.0))
    threading.Thread(target=process.listen, args=(reader,), daemon=True).start()
    try:
        process.run(build(config))
    except StartupError as error:
        kind = KernelFailure if isinstance(error, KernelFailure) else StartupError
        channel.sendall(ipc.encode(kind(str(error))))
    except BrokenPipeError:
        pass
    except Exception:
        logging.exception("The engine failed.")
    # Threads and collectives may never wind down, and the supervisor must hear of this at once.
    os._exit(1)


if __name__ == "__main__":
    main()
