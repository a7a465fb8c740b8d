"""Runs jobs in worker processes, so that a hang or a crash costs one request and never holds the GIL.

Each job first gets a short time slice in the quick pool. One that needs longer restarts in the slow pool, at low
priority and under the full deadline. So an ordinary job never queues behind costly ones for long.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar, cast

from thinkgate.grammar.constraints import ConstraintError, GrammarSettings
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.protocol import FORK, FORK_WITH_XGRAMMAR, Job, JobResult, needs_xgrammar

QUICK_SECONDS = 0.3
_QUICK_WORKERS = 32
_SLOW_WORKERS = 4
_IDLE_WORKERS = 4
_GRACE_SECONDS = 1.0
_START_SECONDS = 120.0
"""For the fork server to load its libraries."""

Result = TypeVar("Result")


class WorkerLost(ConstraintError):
    """The job ran out of time or memory, or crashed. On a quieter machine it might not."""


def as_refusal(error: ConstraintError) -> ConstraintError:
    """What to tell a client whose constraint did not compile."""
    if isinstance(error, WorkerLost):
        return ConstraintError(f"Compiling the constraint {error}; make it smaller or simpler.")
    return error


def _set_deadline(connection: socket.socket, seconds: float) -> None:
    """A read or a write that waits longer raises BlockingIOError, through a `Connection` too."""
    timeval = struct.pack("ll", *divmod(int(min(seconds, 1e9) * 1e6), 1_000_000))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, timeval)


class _Worker:
    """Its own timers end it at a job's deadline. If it is stopped they cannot, so its socket has one too."""

    def __init__(self, ours: socket.socket, seconds: float, has_xgrammar: bool) -> None:
        _set_deadline(ours, seconds + _GRACE_SECONDS)
        self.connection, self.has_xgrammar = Connection(ours.detach()), has_xgrammar
        self.pid: int | None = None

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            if self.pid is not None:
                os.kill(self.pid, signal.SIGKILL)


@dataclass
class _Task(Generic[Result]):
    future: Future[Result]
    finish: Callable[[Any], Result]
    worker: _Worker | None = None
    """The one that is running its job. `lock` guards it, so that a cancellation kills no other's job."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def stop(self) -> None:
        with self.lock:
            if self.worker is not None:
                self.worker.kill()


class WorkerPool:
    _fork_server: subprocess.Popen[bytes]
    _has_shaken_hands: bool
    _has_xgrammar: bool

    def __init__(self, tokenizer_info: TokenizerInfo, settings: GrammarSettings) -> None:
        self._tokenizer_info, self._settings = tokenizer_info, settings
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._closed = False
        self._quick = ThreadPoolExecutor(_QUICK_WORKERS, "grammar")
        self._slow = ThreadPoolExecutor(_SLOW_WORKERS, "grammar-slow")
        self._launch()
        self._started = self._quick.submit(
            lambda: self._idle.append(self._fork(settings.backend == "xgrammar"))
        )

    @property
    def pid(self) -> int:
        """Of the process that forks the workers."""
        return self._fork_server.pid

    def warm(self) -> None:
        """Block until a job would start at once."""
        self._started.result()

    def submit(
        self, method: Any, arguments: tuple[Any, ...], finish: Callable[[Any], Result]
    ) -> Future[Result]:
        """`finish` turns the job's result, or its ConstraintError, into the future's, on another thread.

        Until then, cancelling the future drops the job, and kills its worker if it has one.
        """
        task = _Task(Future(), finish)
        task.future.add_done_callback(lambda _: task.stop())
        job = Job(method, arguments, self._settings.compile_seconds, QUICK_SECONDS)
        self._quick.submit(self._attempt, job, task)
        return task.future

    def close(self) -> None:
        """Jobs that are under way fail."""
        self._closed = True
        self._kill()
        self._quick.shutdown()
        self._slow.shutdown()
        self._kill()
        self._socket.close()
        while self._idle:
            self._idle.pop().connection.close()

    def _attempt(self, job: Job, task: _Task[Result]) -> None:
        future = task.future
        try:
            outcome = None if future.cancelled() else self._run(job, task)
            if isinstance(outcome, WorkerLost) and job.quick_seconds and not self._closed:
                self._slow.submit(self._attempt, replace(job, quick_seconds=None), task)
            elif future.set_running_or_notify_cancel():
                future.set_result(task.finish(outcome))
        except BaseException as error:
            with suppress(InvalidStateError):
                future.set_exception(error)

    def _run(self, job: Job, task: _Task[Result]) -> Any:
        worker, start = None, time.monotonic()
        try:
            worker = self._take_worker(job)
            start = time.monotonic()
            result = self._exchange(worker, job, task)
        except (EOFError, OSError) as error:
            if worker:
                if isinstance(error, BlockingIOError):
                    worker.kill()
                worker.connection.close()
            if time.monotonic() - start >= job.seconds:
                return WorkerLost(f"took longer than {job.seconds:g} s")
            return WorkerLost("crashed or ran out of memory")
        if result is None or result.recycle or task.future.cancelled() or len(self._idle) >= _IDLE_WORKERS:
            worker.connection.close()
        else:
            self._idle.append(worker)
        return result and result.outcome

    def _exchange(self, worker: _Worker, job: Job, task: _Task[Result]) -> JobResult | None:
        with task.lock:
            if task.future.cancelled():
                return None
            task.worker = worker
        try:
            worker.connection.send(job)
            return cast(JobResult, worker.connection.recv())
        finally:
            with task.lock:
                task.worker = None

    def _take_worker(self, job: Job) -> _Worker:
        with_xgrammar = job.method not in ("check", "objections") and needs_xgrammar(
            job.arguments[0], self._settings
        )
        with suppress(IndexError):
            while job.quick_seconds:
                worker = self._idle.pop()
                if worker.has_xgrammar or not with_xgrammar:
                    return worker
                worker.connection.close()
        return self._fork(with_xgrammar)

    def _fork(self, with_xgrammar: bool) -> _Worker:
        with self._lock:
            if self._closed:
                raise EOFError
            if self._fork_server.poll() is not None:
                self._socket.close()
                self._launch()
            try:
                return self._ask_for_worker(with_xgrammar)
            except BlockingIOError:
                self._kill()
                raise

    def _ask_for_worker(self, with_xgrammar: bool) -> _Worker:
        if not self._has_shaken_hands:
            with Connection(os.dup(self._socket.fileno())) as handshake:
                handshake.send((self._tokenizer_info, self._settings))
                handshake.recv()
            self._has_shaken_hands = True
        loads_xgrammar, seconds = with_xgrammar and not self._has_xgrammar, self._settings.compile_seconds
        self._has_xgrammar |= with_xgrammar
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(
                    self._socket, [FORK_WITH_XGRAMMAR if with_xgrammar else FORK], [theirs.fileno()]
                )
            if loads_xgrammar:
                _set_deadline(ours, _START_SECONDS)
                ours.recv(1, socket.MSG_PEEK)
            worker = _Worker(ours, seconds, self._has_xgrammar)
        worker.pid = worker.connection.recv()
        return worker

    def _launch(self) -> None:
        self._socket, theirs = socket.socketpair()
        _set_deadline(self._socket, _START_SECONDS)
        self._has_shaken_hands = self._has_xgrammar = False
        # A process that forks must have no threads, and numpy's BLAS would start some.
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-P", "-m", "thinkgate.grammar.workers.fork_server", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment,
                start_new_session=True,
            )

    def _kill(self) -> None:
        if self._fork_server.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._fork_server.pid, signal.SIGKILL)
            self._fork_server.wait()
