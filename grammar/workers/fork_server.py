"""The process that forks workers: `python -m thinkgate.grammar.workers.fork_server FD`.

It loads llguidance and the vocabulary once, and xgrammar when a job first needs it, so a worker starts warm, in
milliseconds. It has no threads.
When its owner's socket closes, however the owner died, it kills its process group, and so every worker.
"""

from __future__ import annotations

import gc
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.json_schema.findings import shorten
from thinkgate.grammar.workers.protocol import FORK_WITH_XGRAMMAR, Job, JobResult

if TYPE_CHECKING:
    from thinkgate.grammar.workers.jobs import Jobs

MAX_GROWTH_BYTES = 1 << 30
"""A worker that asks for more fails."""
_RECYCLE_BYTES = 64 << 20
"""A worker that has grown by more exits after its job, which bounds every cache in it."""
_LOW_PRIORITY = 5
_ALLOCATIONS_PER_COLLECTION = 50_000
RECURSION_LIMIT = 10_000


def main(owner: socket.socket) -> None:
    import psutil

    # xgrammar's bindings would load torch if they could.
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.setrecursionlimit(RECURSION_LIMIT)
    from thinkgate.grammar.workers.jobs import Jobs

    handshake = Connection(os.dup(owner.fileno()))
    jobs = Jobs(*handshake.recv())
    jobs.warm()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    handshake.send(None)
    handshake.close()
    while True:
        command, descriptors = socket.recv_fds(owner, 1, 1)[:2]
        if not descriptors:
            return
        if command == FORK_WITH_XGRAMMAR:
            _ = jobs.xgrammar
        if os.fork() == 0:
            try:
                owner.close()
                _confine(psutil.Process().memory_info().vms)
                # In a thread, so that the libraries have the same stack here as in the engine.
                thread = threading.Thread(
                    target=_serve, args=(jobs, Connection(descriptors[0]), psutil.Process())
                )
                thread.start()
                thread.join()
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _confine(address_space: int) -> None:
    # Libraries print clients' text in their warnings.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGALRM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    with suppress(ValueError):  # A lower limit is in force.
        resource.setrlimit(resource.RLIMIT_AS, (address_space + MAX_GROWTH_BYTES,) * 2)


def _serve(jobs: Jobs, connection: Connection, process: Any) -> None:
    at_birth, recycle = process.memory_info().rss, False
    with suppress(EOFError, OSError, MemoryError):
        connection.send(os.getpid())
        while not recycle:
            job: Job = connection.recv()
            if job.quick_seconds is None:
                os.nice(_LOW_PRIORITY)
            # Neither signal has a handler, so the kernel ends the process, in native code too.
            signal.setitimer(signal.ITIMER_REAL, job.seconds)
            signal.setitimer(signal.ITIMER_PROF, job.quick_seconds or 0)
            outcome = _outcome(jobs, job)
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
            recycle = job.quick_seconds is None or process.memory_info().rss - at_birth > _RECYCLE_BYTES
            connection.send(JobResult(outcome, recycle))


def _outcome(jobs: Jobs, job: Job) -> Any:
    try:
        return getattr(jobs, job.method)(*job.arguments)
    except ConstraintError as error:
        plain = ConstraintError(shorten(str(error), 1000))
        plain.in_tools = error.in_tools
        return plain
    except MemoryError:
        raise
    except RecursionError:
        return ConstraintError("The constraint is nested too deeply, counting its references.")
    except BaseException as error:  # A panic in Rust is no Exception.
        return ConstraintError(f"The constraint could not be analysed: {shorten(repr(error), 200)}.")


if __name__ == "__main__":
    try:
        with suppress(EOFError, ConnectionError):
            main(socket.socket(fileno=int(sys.argv[1])))
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
