"""Forms the ranks' process group: NCCL on GPUs, gloo on a CPU. Nothing listens beyond the loopback address."""

from __future__ import annotations

import os
import socket
from datetime import timedelta

import psutil
from torch import distributed

from thinkgate.engine.modeling.base import LoadOptions

_LOOPBACK = "127.0.0.1"
_TIMEOUT = timedelta(minutes=30)
"""Ranks may finish loading far apart. A hang while serving is the supervisor's to notice, and much sooner."""


def open_store(ranks: int) -> distributed.TCPStore:
    """Rank 0's end of the rendezvous. Left to make its own socket, a store listens on every address."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        _LOOPBACK, port, ranks, True, _TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def find_store(ranks: int, port: int) -> distributed.TCPStore:
    return distributed.TCPStore(_LOOPBACK, port, ranks, False, _TIMEOUT)


def join_group(store: distributed.TCPStore, options: LoadOptions) -> None:
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, found in interfaces if any(each.address == _LOOPBACK for each in found))
    # The libraries take these settings from the environment alone. LOCAL_RANK is transformers' GPU.
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    on_gpu = options.device.type == "cuda"
    os.environ["LOCAL_RANK"] = str(options.device.index if on_gpu else options.shard.rank)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=options.shard.rank,
        world_size=options.shard.size,
        timeout=_TIMEOUT,
        device_id=options.device if on_gpu else None,
    )
