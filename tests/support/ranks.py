"""Tensor-parallel ranks as threads of this process, which take turns. They spare a test the start of processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import distributed

from thinkgate.engine.modeling.shard import Shard


def on_ranks(size, work):
    """`work(shard)` for each rank, with the collectives that `Shard` uses. Returns each one's result."""
    turn, barrier, offered, own = threading.Lock(), threading.Barrier(size), [None] * size, threading.local()

    def exchange(tensor):
        offered[own.rank] = tensor.clone()
        turn.release()
        try:
            barrier.wait()
            tensors = list(offered)
            barrier.wait()
        finally:
            turn.acquire()
        return tensors

    def all_gather(targets, tensor):
        for target, each in zip(targets, exchange(tensor), strict=True):
            target.copy_(each)

    def run(rank):
        own.rank = rank
        with turn:
            try:
                return work(Shard(rank, size))
            except BaseException:
                barrier.abort()
                raise

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(size) as pool:
        patch.setattr(distributed, "all_reduce", lambda tensor: tensor.copy_(sum(exchange(tensor))))
        patch.setattr(distributed, "all_gather", all_gather)
        return list(pool.map(run, range(size)))
