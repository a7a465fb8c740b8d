"""Runs jobs in worker processes, so that a hang or a crash costs one request and never holds the GIL.

Each job first gets a short time slice in the quick pool. One that needs longer restarts in the slow pool, at low
priority and under the full deadline. So an ordinary job never queues behind costly ones for long.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from thinkgate.grammar.constraints import ConstraintError, GrammarSettings
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.protocol import Job, JobResult

QUICK_SECONDS = 0.3
_QUICK_WORKERS = 32
_SLOW_WORKERS = 4
_IDLE_WORKERS = 4

Result = TypeVar("Result")


class WorkerLost(ConstraintError):
    """The job ran out of time or memory, or crashed. On a quieter machine it might not."""


def as_refusal(error: ConstraintError) -> ConstraintError:
    """What to tell a client whose constraint did not compile."""
    if isinstance(error, WorkerLost):
        return ConstraintError(f"Compiling the constraint {error}; make it smaller or simpler.")
    return error


class WorkerPool:
    _fork_server: subprocess.Popen[bytes]
    _has_shaken_hands: bool

    def __init__(self, tokenizer_info: TokenizerInfo, settings: GrammarSettings) -> None:
        self._handshake, self._seconds = (tokenizer_info, settings), settings.compile_seconds
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._closed = False
        self._quick = ThreadPoolExecutor(_QUICK_WORKERS, "grammar")
        self._slow = ThreadPoolExecutor(_SLOW_WORKERS, "grammar-slow")
        self._launch()
        self._started = self._quick.submit(lambda: self._idle.append(self._fork()))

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
        """`finish` turns the job's result, or its ConstraintError, into the future's, on another thread."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        self._quick.submit(
            self._attempt, Job(method, arguments, self._seconds, QUICK_SECONDS), finish, future
        )
        return future

    def close(self) -> None:
        """Jobs that are under way fail."""
        self._closed = True
        self._kill()
        self._quick.shutdown()
        self._slow.shutdown()
        self._kill()
        self._socket.close()
        while self._idle:
            self._idle.pop().close()

    def _attempt(self, job: Job, finish: Callable[[Any], Result], future: Future[Result]) -> None:
        try:
            outcome = self._run(job)
            if isinstance(outcome, WorkerLost) and job.quick_seconds and not self._closed:
                self._slow.submit(self._attempt, replace(job, quick_seconds=None), finish, future)
            else:
                future.set_result(finish(outcome))
        except BaseException as error:
            future.set_exception(error)

    def _run(self, job: Job) -> Any:
        worker, start = None, time.monotonic()
        try:
            with suppress(IndexError):
                worker = self._idle.pop() if job.quick_seconds else None
            worker = worker or self._fork()
            start = time.monotonic()
            worker.send(job)
            reply: JobResult = worker.recv()
        except (EOFError, OSError):
            if worker:
                worker.close()
            if time.monotonic() - start >= job.seconds:
                return WorkerLost(f"took longer than {job.seconds:g} s")
            return WorkerLost("crashed or ran out of memory")
        if reply.recycle or len(self._idle) >= _IDLE_WORKERS:
            worker.close()
        else:
            self._idle.append(worker)
        return reply.outcome

    def _fork(self) -> Connection:
        with self._lock:
            if self._closed:
                raise EOFError
            if self._fork_server.poll() is not None:
                self._socket.close()
                self._launch()
            if not self._has_shaken_hands:
                with Connection(os.dup(self._socket.fileno())) as handshake:
                    handshake.send(self._handshake)
                    handshake.recv()
                self._has_shaken_hands = True
            ours, theirs = socket.socketpair()
            with ours, theirs:
                socket.send_fds(self._socket, [b"w"], [theirs.fileno()])
                return Connection(ours.detach())

    def _launch(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._has_shaken_hands = False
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
