"""The process of a rank other than 0: it loads its shard, then executes the driver's commands."""

from __future__ import annotations

import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO

import torch
from torch import Tensor, distributed

from thinkgate.engine import ipc
from thinkgate.engine.config import StartupError, first_line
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
    receive_batch,
)
from thinkgate.engine.distributed.group import find_store, join_group
from thinkgate.engine.execution.devices import take_gpu
from thinkgate.engine.execution.platform import Launch, Platform, platform_for
from thinkgate.engine.kernels.dispatch import held_to_references, kernels_for
from thinkgate.engine.modeling.base import Model
from thinkgate.engine.models.loader import load_model


class Worker:
    def __init__(self, model: Model, platform: Platform) -> None:
        self._model, self._platform, self._device = model, platform, platform.device
        self._buffers: dict[tuple[int, ...], Tensor] = {}
        self._graphs: list[Launch] = []
        self._dry_run, self._self_check = ExitStack(), ExitStack()

    def execute(
        self,
        command: Configure | Apply | Forward | Capture | ReplayGraphs | SkipKernels | CheckKernels | Choose,
    ) -> None:
        match command:
            case ReplayGraphs(graphs):
                for number in graphs:
                    self._graphs[number]()
            case Forward(table_shape=shape):
                if shape not in self._buffers:
                    self._buffers[shape] = torch.zeros(shape, dtype=torch.int32, device=self._device)
                self._model.forward(receive_batch(command, self._buffers[shape]))
            case Apply(method, shape, dtype):
                tensor = torch.empty(shape, dtype=dtype, device=self._device)
                distributed.broadcast(tensor, 0)
                getattr(self._model, method)(*(tensor if method == "move_kv" else [tensor]))
            case Configure(method, arguments):
                getattr(self._model, method)(*arguments)
            case Capture(call):
                # Rank 0's warm-up has made the same call plainly, so its kernels are compiled here too.
                self._graphs.append(self._platform.capture(partial(self.execute, call)))
            case SkipKernels(True):
                # Triton is not installed everywhere that the CPU path runs.
                from thinkgate.engine.kernels.tuning.dry_run import skipping_kernels

                self._dry_run.enter_context(skipping_kernels())
            case SkipKernels(False):
                self._dry_run.close()
            case CheckKernels(True):
                checks = held_to_references(self._device, self._platform.name, deferring=True)
                self._self_check.enter_context(checks)
            case CheckKernels(False):
                self._self_check.close()
            case Choose(chosen):
                if choices := kernels_for(self._device).choices:
                    choices.update(chosen)


def _answer(channel: socket.socket, work: Callable[[], Any]) -> Any:
    """Tell rank 0 how a step of start-up went. After a failure it is for rank 0 to end this process."""
    try:
        result = work()
    except (StartupError, RuntimeError, MemoryError) as error:
        channel.sendall(ipc.encode(first_line(error)))
        threading.Event().wait()
    channel.sendall(ipc.encode(None))
    return result


def _take_device(join: Join) -> None:
    torch.set_num_threads(join.threads)
    if join.options.device.type == "cuda":
        take_gpu(join.options.device)


def _serve(channel: socket.socket, stream: BinaryIO) -> None:
    join: Join = ipc.read(stream)
    options = join.options
    _answer(channel, partial(_take_device, join))
    join_group(find_store(options.shard.size, join.port), options)
    model = _answer(channel, partial(load_model, join.checkpoint, options))
    worker = Worker(model, platform_for(options.device))
    with torch.inference_mode():
        while True:
            command = ipc.read(stream)
            if (isinstance(command, Configure) and command.answered) or command == CheckKernels(False):
                _answer(channel, partial(worker.execute, command))
            else:
                worker.execute(command)


def _die_with_rank_0() -> None:
    """Rank 0 holds the other end of our standard input, and never writes. This works inside a collective too."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_die_with_rank_0, daemon=True).start()
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    try:
        _serve(channel, channel.makefile("rb"))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        logging.exception("A tensor-parallel rank failed.")
    # A process group that has lost a member may never wind down.
    os._exit(1)


if __name__ == "__main__":
    main()
