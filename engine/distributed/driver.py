"""A model spread over several ranks, which rank 0's engine uses like any other.

Every call is first announced to the workers, who make it too, in the same order. That is all that keeps the
ranks' collectives paired: a worker knows nothing of requests, drafts or grammars.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, distributed

from thinkgate.engine import ipc
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import KernelFailure, StartupError
from thinkgate.engine.distributed.commands import (
    Apply,
    Capture,
    CheckKernels,
    Choose,
    Configure,
    Forward,
    Join,
    ReplayGraphs,
    SkipKernels,
    send_batch,
)
from thinkgate.engine.distributed.group import join_group, open_store
from thinkgate.engine.distributed.worker_process import WorkerProcess
from thinkgate.engine.execution.platform import platform_for
from thinkgate.engine.kernels.tuning.choices import Key
from thinkgate.engine.modeling.base import Batch, LoadOptions, RecurrentModel, WindowedModel
from thinkgate.engine.modeling.cache_spec import WindowLayout
from thinkgate.engine.modeling.config import check_divisible
from thinkgate.engine.modeling.shard import Shard
from thinkgate.engine.models.loader import load_model

if TYPE_CHECKING:
    from thinkgate.engine.models.heads.target import Target


class Driver:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions, size: int) -> None:
        """`options.device` is rank 0's. On GPUs the other ranks take those that follow it."""
        check_divisible(checkpoint.config.get_text_config(), size)
        devices = _devices(options.device, size)
        self._platform = platform_for(options.device)
        self._captured = self._announced = 0
        self._workers = [WorkerProcess(number) for number in range(1, size)]
        try:
            shards = [replace(options, device=devices[rank], shard=Shard(rank, size)) for rank in range(size)]
            self._model = self._start(checkpoint, shards)
        except BaseException:
            self.close()
            raise
        traits = self._model.traits
        self.traits = replace(traits, description=f"{traits.description}, on {size} ranks")
        self.config = self._model.config

    def allocate_cache(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        self._send(Configure("allocate_cache", (blocks, block_size, windows), answered=True))
        cast(WindowedModel, self._model).allocate_cache(blocks, block_size, windows)
        self._await_answers()

    def allocate_states(self, slots: int, log_tokens: int) -> None:
        self._send(Configure("allocate_states", (slots, log_tokens), answered=True))
        cast(RecurrentModel, self._model).allocate_states(slots, log_tokens)
        self._await_answers()

    def copy_state(self, source: int, target: int) -> None:
        self._send(Configure("copy_state", (source, target)))
        cast(RecurrentModel, self._model).copy_state(source, target)

    def forward(self, batch: Batch) -> Tensor:
        self._call(Forward.of(batch))
        send_batch(batch)
        return self._model.forward(batch)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        slots = torch.stack([sources, destinations])
        self._call(Apply("move_kv", tuple(slots.shape), slots.dtype))
        distributed.broadcast(slots, 0)
        self._model.move_kv(sources, destinations)

    def logits(self, hidden: Tensor) -> Tensor:
        self._call(Apply("logits", tuple(hidden.shape), hidden.dtype))
        distributed.broadcast(hidden.contiguous(), 0)
        return self._model.logits(hidden)

    def embed(self, tokens: Tensor) -> Tensor:
        self._call(Apply("embed", tuple(tokens.shape), tokens.dtype))
        distributed.broadcast(tokens.contiguous(), 0)
        return self._model.embed(tokens)

    def set_aux_hidden_state_layers(self, layers: Sequence[int]) -> None:
        self._send(Configure("set_aux_hidden_state_layers", (tuple(layers),)))
        self._model.set_aux_hidden_state_layers(layers)

    def release(self, req_index: int) -> None:
        self._send(Configure("release", (req_index,)))
        self._model.release(req_index)

    @contextmanager
    def skipping_kernels(self) -> Iterator[None]:
        """Within this, the workers launch no Triton kernel. They still join every collective."""
        self._send(SkipKernels(True))
        yield
        self._send(SkipKernels(False))

    @contextmanager
    def checking_kernels(self) -> Iterator[None]:
        """Within this, each worker holds its kernels to their references, on its own GPU."""
        self._send(CheckKernels(True))
        yield
        self._send(CheckKernels(False))
        try:
            self._await_answers()
        except StartupError as error:
            raise KernelFailure(str(error)) from error

    def share_choices(self, chosen: dict[Key, Any]) -> None:
        self._send(Choose(chosen))

    def announce(self, replay: Callable[[], None]) -> Callable[[], None]:
        """Given the replay of the graph just captured, one that has the workers replay their part of it."""
        graphs, self._announced = range(self._announced, self._captured), self._captured
        if not graphs:
            return replay

        def replay_together() -> None:
            self._send(ReplayGraphs(graphs))
            replay()

        return replay_together

    def close(self) -> None:
        """For a process that goes on without this model. Workers also end when the process does."""
        for worker in self._workers:
            worker.terminate()
        self._workers = []
        # NCCL would wait for the ranks that are gone.
        if distributed.is_initialized() and not self._platform.asynchronous:
            distributed.destroy_process_group()

    def _start(self, checkpoint: Checkpoint, shards: list[LoadOptions]) -> Target:
        store, threads = open_store(len(shards)), max(torch.get_num_threads() // len(shards), 1)
        torch.set_num_threads(threads)
        files = replace(checkpoint)  # Without what it has cached.
        for worker, options in zip(self._workers, shards[1:], strict=True):
            worker.send(ipc.encode(Join(files, options, store.port, threads)))
        self._await_answers()
        join_group(store, shards[0])
        model = load_model(checkpoint, shards[0])
        self._await_answers()
        return cast("Target", model)

    def _call(self, call: Apply | Forward) -> None:
        capturing = self._platform.capturing
        self._captured += capturing
        self._send(Capture(call) if capturing else call)

    def _send(self, command: object) -> None:
        message = ipc.encode(command)
        for worker in self._workers:
            worker.send(message)

    def _await_answers(self) -> None:
        for worker in self._workers:
            worker.await_answer()


def _devices(first: torch.device, size: int) -> list[torch.device]:
    if first.type != "cuda":
        return [first] * size
    start, count = first.index or 0, torch.cuda.device_count()
    if start + size > count:
        raise StartupError(
            f"--tensor-parallel-size {size} needs {size} GPUs from cuda:{start} on, and torch sees {count} "
            "in all; lower it, or check CUDA_VISIBLE_DEVICES."
        )
    return [torch.device("cuda", start + rank) for rank in range(size)]
