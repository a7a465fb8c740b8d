"""A platform on the CPU that is as unforgiving as CUDA may be.

- The stream runs nothing until the host waits for an event, and then only what came before that event. A host
  buffer that is rewritten too soon, or read too soon, therefore gives wrong tokens.
- A graph is the list of operations that ran in its capture, on the same tensors and the same Python values.
  After each replay, all that it allocated is poisoned.

The kernels are the torch references, each queued as one launch.
"""

from collections import deque
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.kernels.dispatch import REFERENCE, checked

SYNCING = ("_local_scalar_dense", "item", "nonzero", "equal", "is_nonzero")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def poison(tensor):
    """Indices stay in range, so that a stale one gives a wrong result and no crash."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


class _Queueing(TorchDispatchMode):
    def __init__(self, platform):
        super().__init__()
        self._platform = platform

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if set(types) - {torch.Tensor, torch.nn.Parameter}:  # A subclass goes first, as on a real device.
            return NotImplemented
        # Under inference mode, operations such as `to` arrive whole, and may or may not copy.
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        assert name not in SYNCING, f"{name} waits for the device"
        if "empty" in name:
            return poison(func(*args, **kwargs))
        if func.is_view or name in ("_unsafe_view", "lift_fresh"):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self._platform.queue(partial(func, *args, **kwargs))
            return args[0]
        # A dry run gives the outputs' shapes. The real indices may not have arrived yet.
        blanks = tree_map_only(
            torch.Tensor, lambda t: t if t.is_floating_point() else torch.zeros_like(t), args
        )
        return self._platform.launch(partial(func, *args, **kwargs), func(*blanks, **kwargs))


class LazyPlatform(Platform):
    asynchronous = True

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.replays = 0
        self._stream, self._finished = deque(), 0
        self._graph, self._lazy = None, False
        self.kernels = checked(self._queued_kernels())

    @property
    def capturing(self):
        return self._graph is not None

    @contextmanager
    def lazily(self):
        """Start-up runs outside this: loading and the self-check read results without events."""
        self._lazy = True
        try:
            with _Queueing(self):
                yield
        finally:
            self._lazy = False
            self._run_until(self._finished + len(self._stream))

    def pinned(self, shape, dtype):
        with _disable_current_modes():
            return torch.full(shape, 77, dtype=dtype)

    def record_event(self):
        assert not self.capturing, "an event is recorded in a capture"
        return partial(self._run_until, self._finished + len(self._stream))

    def capture(self, function):
        graph = self._graph = SimpleNamespace(work=[], scratch=[])
        try:
            with _Queueing(self):
                function()
        finally:
            self._graph = None

        def replay():
            self.replays += 1
            for work in (*graph.work, *(partial(poison, tensor) for tensor in graph.scratch)):
                self.queue(work)

        return replay

    def queue(self, work):
        if self.capturing:
            self._graph.work.append(work)
        elif self._lazy:
            self._stream.append(work)
        else:
            work()

    def launch(self, compute, outputs):
        """Returns `outputs`, which hold nothing until `compute` has had its turn."""
        with _disable_current_modes():
            for tensor in tensors_in(outputs):
                poison(tensor)
        if self.capturing:
            self._graph.scratch += tensors_in(outputs)
        self.queue(
            lambda: [a.copy_(b) for a, b in zip(tensors_in(outputs), tensors_in(compute()), strict=True)]
        )
        return outputs

    def _run_until(self, count):
        assert not self.capturing, "the host waits in a capture"
        with _disable_current_modes(), torch.inference_mode():
            while self._finished < count:
                self._finished += 1
                self._stream.popleft()()

    def _queued_kernels(self):
        def queued(kernel, blank):
            return lambda *operands: self.launch(partial(kernel, *operands), blank(*operands))

        def attend(queries, cache, plan, scoring):
            return REFERENCE.attend(queries, cache, REFERENCE.plan_attention(plan.metadata, 0, 0), scoring)

        def like_first(first, *_):
            return torch.empty_like(first)

        return replace(
            REFERENCE,
            plan_attention=lambda metadata, *_: SimpleNamespace(metadata=metadata),
            attend=queued(attend, like_first),
            delta_rule=queued(
                REFERENCE.delta_rule,
                lambda projected, _, params, *__: torch.empty_like(projected[:, params.conv.shape[1] :]),
            ),
            fused_moe=queued(REFERENCE.fused_moe, like_first),
            sample=queued(REFERENCE.sample, lambda logits, _: torch.empty(len(logits), dtype=torch.int32)),
            rank=queued(
                REFERENCE.rank,
                lambda logits, _, width: tuple(
                    torch.empty(len(logits), width, dtype=dtype) for dtype in (torch.int32, torch.float32)
                ),
            ),
        )
