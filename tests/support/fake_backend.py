"""`FakeGpu` for the Transformers backend, and for rank 0 of several.

The backend's trial compares values, so here every way passes it; tests on tiny models show that it does. A
collective only counts as an operation, and NCCL's buffers are not counted.
"""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import torch
import transformers.masking_utils  # noqa: F401  (its annotations need the real torch.cuda)
from torch.utils._device import DeviceContext

from tests.support.fake_cuda import FakeGpu
from tests.support.lazy_platform import tensors_in
from thinkgate.engine.modeling.shard import Shard
from thinkgate.engine.models.hf import probe
from thinkgate.engine.models.loader import load_model
from thinkgate.engine.startup.assemble import assemble


class FakeBackendGpu(FakeGpu):
    weight_bytes = 0
    """What the GPU holds once the models are loaded."""
    _building = False
    """Under `torch.device("meta")` transformers builds a model of placeholders, which are on no GPU."""

    def __init__(self, name, script=None):
        super().__init__(name, script)
        # Placing each of the million tiny tensors would take most of the time.
        place = self.memory.allocate
        self.memory.allocate = lambda size, pool: place(size, pool) if size > 1 << 16 else lambda: None

    def start(self, config):
        core = super().start(config)
        # A model with a cache for each request reads its batch back, so it is allowed to wait.
        self._serving = "no CUDA graphs" not in core.info.summary
        return core

    def __enter__(self):
        super().__enter__()
        self._patches.enter_context(patch.object(probe._Trial, "error", lambda *_: 0.0))
        # Tensors that other threads load would not be seen.
        self._patches.enter_context(patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"))
        on_default_device = DeviceContext.__torch_function__

        def building(*arguments, **keywords):
            with patch.object(self, "_building", True):
                return on_default_device(*arguments, **keywords)

        stubs = {
            "torch.utils._device.DeviceContext.__torch_function__": building,
            "thinkgate.engine.startup.load.assemble": self._assemble,
            "thinkgate.engine.startup.load.Driver": _first_rank,
            "torch.distributed.all_reduce": lambda *_: self._count(),
            "torch.distributed.all_gather": lambda *_: self._count(),
            "torch.Tensor.tolist": _read_back,
        }
        for target, stub in stubs.items():
            self._patches.enter_context(patch(target, stub))
        return self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self._building:
            result = func(*args, **kwargs or {})
            for tensor in tensors_in(result):
                tensor.untyped_storage().counted = None
            return result
        asks = func.overloadpacket.__name__ in ("_local_scalar_dense", "is_nonzero", "item")
        if asks and args[0].is_meta and args[0].dtype == torch.bool and not (self._graph or self._serving):
            return True  # transformers asks whether a mask is the plain one.
        return super().__torch_dispatch__(_remembering(func), types, args, kwargs)

    def _assemble(self, *arguments):
        self.weight_bytes = sum(sum(segment.used.values()) for segment in self.memory.segments)
        return assemble(*arguments)

    def _transfer(self, into, source, non_blocking=False):
        if into.is_meta and into.dtype == torch.int32 and into.storage_offset() == 0:
            into.untyped_storage().uploaded = source.numpy().ravel().copy()
        return super()._transfer(into, source, non_blocking)


class _Remembering:
    """An operation that makes one new tensor. torch works out its shape in Python, so that is done once."""

    def __init__(self, func):
        self._func, self._layouts = func, {}
        self.overloadpacket, self._schema = func.overloadpacket, func._schema

    def __call__(self, *args, **kwargs):
        key = _signature((args, tuple(kwargs.items())))
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result = self._func(*args, **kwargs)
        if result.is_meta:
            self._layouts[key] = (result.shape, result.stride(), result.dtype)
        return result


@cache
def _remembering(func):
    returns = func._schema.returns
    fresh = len(returns) == 1 and str(returns[0].type) == "Tensor" and not returns[0].alias_info
    # These may return their input, whatever their schema says.
    aliasing = func.overloadpacket.__name__ in ("_unsafe_view", "dropout", "type_as")
    return _Remembering(func) if fresh and not aliasing and not func._schema.is_mutable else func


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _first_rank(checkpoint, options, size):
    return load_model(checkpoint, replace(options, shard=Shard(0, size)))


def _read_back(tensor, tolist=torch.Tensor.tolist):
    if not tensor.is_meta:
        return tolist(tensor)
    return tensor.untyped_storage().uploaded[tensor.storage_offset() :][: len(tensor)].tolist()
