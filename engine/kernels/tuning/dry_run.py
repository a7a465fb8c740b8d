"""Runs code without its Triton kernels: to learn what it would launch, and to compile all of that at once."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import triton
from torch.overrides import TorchFunctionMode
from triton.runtime.jit import KernelInterface

_MOST_THREADS = 8  # About a fifth of a compilation holds the GIL, so more would only wait for it.
_UNINITIALIZED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"})


class Prefilled(TorchFunctionMode):
    """Within this, no tensor starts uninitialized: floats hold `value`, and integers, which may be indices, hold 0."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _UNINITIALIZED:
            result.fill_(self._value if result.is_floating_point() else 0)
        return result


@contextmanager
def skipping_kernels() -> Iterator[None]:
    """A Triton launch does nothing, and leaves zeros in new tensors. torch's own operations run."""
    with _launching(lambda kernel, grid: lambda *arguments, **options: None):
        yield


@contextmanager
def compiling_kernels() -> Iterator[None]:
    """As `skipping_kernels`, but each kernel is compiled in the background. The exit waits for them all.

    A kernel that cannot be compiled raises its error when it is really launched.
    """
    with (
        _BoundedPool(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
        _launching(lambda kernel, grid: partial(kernel.run, grid=grid, warmup=True)),
    ):
        yield


@contextmanager
def _launching(launcher: Callable[[Any, Any], Callable[..., Any]]) -> Iterator[None]:
    """Triton has no switch for this, so `kernel[grid]` is redefined. Nothing else launches during start-up."""
    usual, KernelInterface.__getitem__ = KernelInterface.__getitem__, launcher
    try:
        with Prefilled(0):
            yield
    finally:
        KernelInterface.__getitem__ = usual


class _BoundedPool(ThreadPoolExecutor):
    """`submit` waits for a free thread, so a caller that watches the clock never has a backlog to wait for."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, "compile")
        self._free = threading.Semaphore(threads)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        self._free.acquire()
        future = super().submit(_persistently, partial(function, *arguments, **keywords))
        future.add_done_callback(lambda _: self._free.release())
        return future


def _persistently(compile_kernel: Callable[[], Any]) -> Any:
    """Before 3.11.8 and 3.12.2, Python's parser can fail when two threads use it, and Triton would keep that error."""
    try:
        return compile_kernel()
    except SystemError:
        return compile_kernel()
