"""The engine's asyncio face. The core runs in a child process, which is restarted if it dies or stalls.

HTTP work therefore never holds the GIL while kernels are launched, and a crash costs only the requests in
flight, each of which is told at once.
"""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from thinkgate.engine import ipc
from thinkgate.engine.checkpoint.pinning import folder_digest, pinned
from thinkgate.engine.children import child_command, child_environment
from thinkgate.engine.config import EngineConfig, KernelFailure, StartupError
from thinkgate.engine.outputs import Outputs
from thinkgate.engine.process.main import default_build
from thinkgate.engine.process.output_stream import OutputStream
from thinkgate.engine.protocol import (
    EngineCoreRequest,
    EngineInfo,
    ErrorCode,
    RequestError,
    Stats,
)

if TYPE_CHECKING:
    from thinkgate.engine.core.engine_core import EngineCore

logger = logging.getLogger(__name__)
_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30.0
_RESTART_SLACK = 3  # A restart may take this many times as long as the first start, and the stall timeout.
_HEALTHY_SECONDS = 60.0  # An engine that lived this long has its earlier failures forgiven.
_CRASHES = (
    -signal.SIGSEGV,
    -signal.SIGABRT,
    -signal.SIGILL,
)  # As when Triton's compiler fails on a candidate.


@dataclass(frozen=True)
class _Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def spawn(cls) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, Ctrl-C reaches only the server, and one signal ends all that it starts.
            process = await asyncio.create_subprocess_exec(
                *child_command("thinkgate.engine.process.main", theirs),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=child_environment(),
            )
        return cls(process, *await asyncio.open_connection(sock=ours, limit=1 << 22))

    def send(self, message: object) -> None:
        """A message to a dead child is dropped: the supervisor is about to fail whatever it concerned."""
        if not self.writer.is_closing():
            self.writer.write(ipc.encode(message))

    async def kill(self) -> int:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.writer.close()
        return await self.process.wait()


class AsyncEngine:
    def __init__(
        self,
        config: EngineConfig,
        *,
        build: Callable[[EngineConfig], EngineCore] = default_build,
        on_stats: Callable[[Stats], None] | None = None,
        on_give_up: Callable[[], None] | None = None,
    ) -> None:
        self.info: EngineInfo
        self.ready = False
        self.given_up = False
        self.restarts = 0
        self._config = config
        self._build = build
        self._on_stats = on_stats or (lambda stats: None)
        self._on_give_up = on_give_up or (lambda: None)
        self._streams: dict[str, OutputStream] = {}
        self._outbox: list[EngineCoreRequest | str] = []
        self._restart_seconds = 0.0
        self._digest = ""
        self._child: _Child | None = None
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def pid(self) -> int | None:
        return self._child.process.pid if self._child else None

    async def start(self) -> EngineInfo:
        started = time.monotonic()
        if self._build is default_build:  # No other build reads checkpoints.
            self._config = await asyncio.to_thread(pinned, self._config)
        self._digest = await self._folder_digest()
        child = await self._launch()
        self._restart_seconds = self._config.stall_seconds + _RESTART_SLACK * (time.monotonic() - started)
        self._supervisor = asyncio.create_task(self._supervise(child))
        return self.info

    async def stop(self) -> None:
        if self._supervisor is not None:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        self._fail_all("The server is shutting down.")
        if self._child is not None:
            await self._child.kill()
            self._child = None

    def submit(self, request: EngineCoreRequest, max_backlog: int | None = None) -> OutputStream:
        if not self.ready or self._child is None:
            raise RequestError(
                ErrorCode.UNAVAILABLE, "The engine is not running just now; try again shortly."
            )
        self._post(request)
        stream = self._streams[request.id] = OutputStream(partial(self._abort, request.id), max_backlog)
        return stream

    def _abort(self, request_id: str) -> None:
        if self._streams.pop(request_id, None) and self.ready:
            self._post(request_id)

    def _post(self, message: EngineCoreRequest | str) -> None:
        """A request's choices go in one pickle, so the prompt, schema and bias that they share cross once."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and self._child is not None:
            self._child.send(messages)

    async def _launch(self) -> _Child:
        """After a fault CUDA refuses every call of a process, so the default kernels need a new one."""
        try:
            return await self._start_child()
        except KernelFailure as error:
            if not self._config.autotune or self._config.device == "cpu":
                raise
            logger.warning("%s The engine starts again without tuning, as with --no-autotune.", error)
        self._config = replace(self._config, autotune=False)
        return await self._start_child()

    async def _start_child(self) -> _Child:
        child = self._child = await _Child.spawn()
        try:
            child.send((self._build, self._config))
            result = await ipc.receive(child.reader)
        except (EOFError, OSError):
            status = await child.kill()
            hint = ", which often means too little memory" if status == -signal.SIGKILL else ""
            kind = KernelFailure if status in _CRASHES else StartupError
            raise kind(f"The engine ended during start-up, with status {status}{hint}.") from None
        except asyncio.CancelledError:
            await child.kill()
            raise
        if isinstance(result, StartupError):
            await child.kill()
            raise result
        self.info, self.ready = result, True
        return child

    async def _folder_digest(self) -> str:
        """Constant for a hub model, which its commit pins."""
        return await asyncio.to_thread(folder_digest, Path(self._config.model).expanduser())

    async def _supervise(self, child: _Child | None) -> None:
        failures = 0
        while True:
            if child is not None:
                started = time.monotonic()
                cause = await self._relay(child)
                self._fail_all(f"The engine {cause} and this request was lost; send it again.")
                logger.error("The engine %s (status %s).", cause, await child.kill())
                failures = 0 if time.monotonic() - started > _HEALTHY_SECONDS else failures
            failures += 1
            if failures > self._config.max_restarts:
                logger.error("The engine has failed %d times in a row and is given up.", failures)
                self.given_up = True
                self._on_give_up()
                return
            await asyncio.sleep(min(_FIRST_BACKOFF_SECONDS * 2 ** (failures - 1), _MAX_BACKOFF_SECONDS))
            self.restarts += 1
            try:
                async with asyncio.timeout(self._restart_seconds):
                    if await self._folder_digest() != self._digest:
                        raise StartupError(
                            f"The tokenizer or the configs in {self._config.model!r} have changed since the server "
                            "read them; restart the server."
                        )
                    child = await self._launch()
                logger.warning("The engine is running again.")
            except TimeoutError:
                logger.error("The engine did not restart within %.0f s.", self._restart_seconds)
                child = None
            except (StartupError, OSError) as error:
                logger.error("The engine did not restart: %s", error)
                child = None

    async def _relay(self, child: _Child) -> str:
        """Pass reports on until the child fails, and say how it did."""
        try:
            while True:
                async with asyncio.timeout(self._config.stall_seconds):
                    outputs, stats = await ipc.receive(child.reader)
                self._deliver(outputs)
                self._on_stats(stats)
        except TimeoutError:
            return f"stalled for {self._config.stall_seconds:g} s with no progress (--stall-timeout)"
        except (EOFError, OSError):
            return "died"
        except Exception:
            logger.exception("A report from the engine could not be handled.")
            return "sent a malformed report"

    def _deliver(self, outputs: Outputs) -> None:
        for output in outputs:
            over = output.finish is not None or output.error is not None
            take = self._streams.pop if over else self._streams.get
            if stream := take(output.request_id, None):
                stream.deliver(output)

    def _fail_all(self, message: str) -> None:
        self.ready, self._outbox = False, []
        for stream in list(self._streams.values()):
            stream.fail(RequestError(ErrorCode.UNAVAILABLE, message))
        self._on_stats(Stats())
