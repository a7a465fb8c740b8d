"""The real start-up and step, at full size, on a GPU that is not there.

Tensors of torch's meta device, which have shapes and no memory, stand for the GPU's, and stubs stand for
`torch.cuda`. Triton launches are keyed as Triton keys them, and not run. What CUDA would refuse raises, and a
model of torch's caching allocator keeps count of the memory. There are no values or times, so the self-check is
left out, and a script tells the tuner how long each launch takes and whether it is right.
"""

import json
import math
import struct
import tempfile
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from tests.support.checkpoints import save_tokenizer
from tests.support.gpus import GPUS, block_drafter
from tests.support.lazy_platform import SYNCING, tensors_in
from thinkgate.engine.execution.platform import CudaPlatform
from thinkgate.engine.startup.load import build_core

MIB, GIB = 1 << 20, 1 << 30
CONTEXT_BYTES = GIB // 2
"""What the driver takes before torch has allocated anything."""
L2_BYTES = 8 * MIB
"""Less than any real GPU has, since the tuner makes copies of its operands to outgrow it, and those take time."""
WRONG = math.nan
"""What a script gives for a launch whose result is wrong."""


class CudaError(AssertionError):
    """What a GPU would refuse, or what would stall it."""


def save_hollow(folder, family="qwen3", **settings):
    """A bfloat16 checkpoint whose files are holes, and so take no disk."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, dtype="bfloat16", **settings)
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder)
    save_tokenizer(folder)
    return save_holes(folder, {name: parameter.shape for name, parameter in network.named_parameters()})


def save_hollow_block_drafter(folder, kind, target, **sizes):
    config, shapes = block_drafter(kind, target, **sizes)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return save_holes(folder, shapes)


def save_holes(folder, shapes):
    # One file each, since the kernel may refuse to map more than the machine's memory at once.
    for name, shape in shapes.items():
        size = 2 * math.prod(shape)
        header = json.dumps({name: {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}})
        header = header.ljust(-(-len(header) // 8) * 8).encode()
        with open(folder / f"{name}.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            file.truncate(8 + len(header) + size)
    return str(folder)


@dataclass(eq=False)
class _Segment:
    size: int
    kind: tuple
    used: dict = field(default_factory=dict)
    """Sizes by offset."""

    def gaps(self):
        edges = [0, *(edge for at in sorted(self.used) for edge in (at, at + self.used[at])), self.size]
        return [(end - start, start) for start, end in zip(edges[::2], edges[1::2], strict=True)]


class Allocator:
    """As torch's: the best fit among segments that it keeps, with small tensors and graphs in pools of their own."""

    def __init__(self, total):
        self.total, self.segments, self.peak = total, [], 0
        self.pools = set()
        """Those of living graphs."""

    @property
    def reserved(self):
        return sum(segment.size for segment in self.segments)

    def allocate(self, size, pool):
        size = -(-size // 512) * 512
        kind = (size <= MIB, pool)
        roomy = (s for s in self.segments if s.kind == kind and s.size - sum(s.used.values()) >= size)
        fits = [(room, at, segment) for segment in roomy for room, at in segment.gaps() if room >= size]
        _, at, segment = min(fits, key=lambda fit: fit[0]) if fits else (0, 0, self._grow(size, kind))
        segment.used[at] = size
        return lambda: segment.used.pop(at)

    def empty_cache(self):
        self.segments = [
            segment for segment in self.segments if segment.used or segment.kind[1] in self.pools
        ]

    def _grow(self, size, kind):
        size = (
            2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else math.ceil(size / (2 * MIB)) * 2 * MIB
        )
        if self.reserved + size > self.total - CONTEXT_BYTES:
            self.empty_cache()
        if self.reserved + size > self.total - CONTEXT_BYTES:
            raise torch.OutOfMemoryError(f"{size} bytes more do not fit")
        self.segments.append(_Segment(size, kind))
        self.peak = max(self.peak, self.reserved)
        return self.segments[-1]


@dataclass(eq=False)
class _Graph:
    gpu: "FakeGpu"
    pool: object = None
    size: int = 0
    microseconds: float = 0

    def replay(self):
        self.gpu.counts.update(launches=1, graphs=1, operations=self.size)
        self.gpu.microseconds += self.microseconds


@dataclass
class _Event:
    gpu: "FakeGpu"
    microseconds: float | None = None

    def record(self):
        self.gpu.wait()
        self.microseconds = self.gpu.microseconds

    def elapsed_time(self, end):
        return (end.microseconds - self.microseconds) / 1000


class FakePlatform(CudaPlatform):
    def pinned(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        tensor.untyped_storage().pinned_here = True
        return tensor


@cache
def _binder(function):
    skipped = getattr(function, "do_not_specialize", None) or getattr(function, "kwargs", {}).get(
        "do_not_specialize"
    )
    jit = JITFunction(function.fn, do_not_specialize=skipped)
    return create_function_from_signature(jit.signature, jit.params, make_backend(GPUTarget("cuda", 90, 32)))


class FakeGpu(TorchDispatchMode):
    """Use it as a context, and `start` an engine inside.

    Kernels are tuned only if there is a `script`. That takes the name of a Triton kernel or a torch operation and
    its arguments, by name or by position. It returns microseconds or WRONG, or raises as a compiler would.
    """

    def __init__(self, name, script=None, cache_folder=None):
        super().__init__()
        self._script, self._cache_folder, self._wrong = script, cache_folder, False
        self.microseconds = 0.0
        """The device's clock."""
        self.hardware, self.memory = GPUS[name].gpu, Allocator(int(GPUS[name].gib * GIB))
        self.counts = Counter()
        """Of "launches" by the host, "graphs" among those, "operations" on the device, and "late compilations",
        which the host waited for one at a time."""
        self._serving, self._graph, self._compiled = False, None, set()

    def start(self, config):
        config = config if self._script else replace(config, autotune=False)
        core = build_core(config, FakePlatform(torch.device("meta")))
        self._serving = True
        return core

    def __enter__(self):
        self._patches = ExitStack()
        for name, stub in self._stubs().items():
            self._patches.enter_context(patch.object(torch.cuda, name, stub))
        for kind in (JITFunction, InterpretedFunction):
            self._patches.enter_context(patch.object(kind, "run", lambda *a, **k: self._launch(*a, **k)))
        # Scripted times must never reach a real cache.
        folder = self._cache_folder or self._patches.enter_context(tempfile.TemporaryDirectory())
        self._patches.enter_context(patch.dict("os.environ", TRITON_CACHE_DIR=str(folder)))
        contest = "thinkgate.engine.kernels.tuning.contest"
        self._patches.enter_context(patch(f"{contest}.reference_results", lambda *_: None))
        self._patches.enter_context(patch(f"{contest}.mismatch", lambda *_: "by the script" * self._wrong))
        self._patches.enter_context(patch("triton.knobs.runtime.jit_post_compile_hook", None))
        for check in ("checking_kernels", "check_kernels", "check_graphs"):
            self._patches.enter_context(patch(f"thinkgate.engine.startup.assemble.{check}"))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name, inputs = kwargs or {}, func.overloadpacket.__name__, tensors_in((args, kwargs))
        on_device = {tensor.is_meta for tensor in inputs if tensor.ndim or tensor.is_meta}
        if name in SYNCING and True in on_device:
            raise CudaError(f"{name} waits for the device{' in a capture' if self._graph else ''}")
        if name == "copy_" and len(on_device) == 2:
            return self._transfer(*args, **kwargs)
        if len(on_device) == 2:
            raise CudaError(f"{name} is given a tensor that stayed on the host")
        if name in ("to", "_to_copy") and (self._graph or self._serving):
            target = kwargs.get("device") or next(
                (arg for arg in args if isinstance(arg, torch.device)), None
            )
            if target and target.type != args[0].device.type:
                raise CudaError("a copy between host and device makes the host wait")
        result = func(*args, **kwargs)
        fresh = [t.untyped_storage() for t in tensors_in(result) if t.is_meta]
        fresh = [storage for storage in fresh if storage.nbytes() and not hasattr(storage, "counted")]
        for storage in fresh:
            storage.counted = weakref.finalize(
                storage, self.memory.allocate(storage.nbytes(), self._graph and self._graph.pool)
            )
        if "empty" not in name and (fresh or (func._schema.is_mutable and True in on_device)):
            self._count(self._scripted(name, dict(enumerate(args))))
        return result

    def _transfer(self, into, source, non_blocking=False):
        host = source if into.is_meta else into
        if self._graph:
            raise CudaError("a capture copies between host and device")
        if self._serving and not (non_blocking and hasattr(host.untyped_storage(), "pinned_here")):
            raise CudaError("a copy between host and device makes the host wait")
        self._count()
        return into if into.is_meta else into.fill_(65 if into.dtype in (torch.int32, torch.int64) else 0)

    def _launch(self, kernel, *args, grid, warmup, **options):
        name = kernel.fn.__name__
        if not all(tensor.is_meta for tensor in tensors_in(args)):
            raise CudaError(f"{name} is given a tensor that stayed on the host")
        if min(grid) < 1 or max(grid[1:], default=0) > 65535:
            raise CudaError(f"{name} has a grid of {grid}")
        arguments, *specialization = _binder(kernel)(*args, **options)
        key, microseconds = (name, *map(repr, specialization)), self._scripted(name, arguments | options)
        if key not in self._compiled and (self._graph or self._serving):
            raise CudaError(f"{name} compiles {'in a capture' if self._graph else 'after warm-up'}: {key}")
        if key not in self._compiled and not warmup:
            self.counts["late compilations"] += 1
        self._compiled.add(key)
        if not warmup:
            self._count(microseconds)

    def _scripted(self, name, arguments):
        return self._script(name, arguments) if self._script else 0

    def _count(self, microseconds=0):
        self._wrong |= math.isnan(microseconds)
        if self._serving and math.isnan(microseconds):
            raise CudaError("a wrong kernel is serving")
        if self._graph:
            self._graph.size += 1
            self._graph.microseconds += microseconds
        else:
            self.counts.update(launches=1, operations=1)

    def wait(self):
        if self._graph:
            raise CudaError("the host waits for the device in a capture")

    def _stubs(self):
        gpu, memory = self.hardware, self.memory
        properties = SimpleNamespace(name=gpu.name, multi_processor_count=gpu.multiprocessors)
        properties.major, properties.minor = divmod(gpu.capability, 10)
        properties.shared_memory_per_block_optin = gpu.shared_bytes
        properties.L2_cache_size = L2_BYTES

        def synchronize(_):
            self.wait()
            self._wrong = False

        @contextmanager
        def capture(graph, pool=None, **_):
            memory.empty_cache()
            graph.pool = pool or object()
            memory.pools.add(graph.pool)
            if pool is None:
                weakref.finalize(graph, memory.pools.discard, graph.pool)
            self._graph = graph
            try:
                yield
            finally:
                self._graph = None
            if pool and math.isnan(graph.microseconds):
                raise CudaError("a wrong kernel is in a graph")

        return {
            "CUDAGraph": lambda: _Graph(self),
            "Event": lambda enable_timing: _Event(self),
            "synchronize": synchronize,
            "graph": capture,
            "graph_pool_handle": object,
            "is_current_stream_capturing": lambda: bool(self._graph),
            "current_stream": lambda _: SimpleNamespace(
                record_event=lambda: SimpleNamespace(synchronize=self.wait)
            ),
            "get_device_properties": lambda _: properties,
            "empty_cache": memory.empty_cache,
            "mem_get_info": lambda _: (memory.total - CONTEXT_BYTES - memory.reserved, memory.total),
            "memory_reserved": lambda _: memory.reserved,
            "max_memory_reserved": lambda _: memory.peak,
            "reset_peak_memory_stats": lambda _: setattr(memory, "peak", memory.reserved),
        }
