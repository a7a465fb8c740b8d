"""Blocks for a result in a way that one Ctrl-C ends, also inside `asyncio.run`.

There the first Ctrl-C raises nothing. It only cancels the main task, which cannot notice while it is blocked.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1


def watch_cancellation() -> Callable[[], None]:
    """Returns a function that raises CancelledError once the caller's task, if any, has been cancelled anew."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    before = task.cancelling() if task else 0

    def check() -> None:
        if task and task.cancelling() > before:
            raise asyncio.CancelledError

    return check


def wait(future: futures.Future[T]) -> T:
    """An interruption cancels the future."""
    check = watch_cancellation()
    try:
        while not future.done():
            futures.wait([future], _POLL_SECONDS)
            check()
        return future.result()
    finally:
        future.cancel()
