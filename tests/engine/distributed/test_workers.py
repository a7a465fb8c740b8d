"""Two ranks behind the supervisor: on GPUs, with NCCL and CUDA graphs, where there are two."""

import asyncio
import ipaddress
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from tests.support.checkpoints import save_pair
from tests.support.scripted import generate
from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema

SCHEMA = JsonSchema(json.dumps({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 5}))
REQUESTS = [
    EngineCoreRequest("greedy", list(range(5, 45)), 30, SamplingParams(temperature=0), ignore_eos=True),
    EngineCoreRequest("sampled", [9, 8, 7], 30, SamplingParams(seed=3, top_k=20, top_p=0.9), ignore_eos=True),
    EngineCoreRequest("schema", [20, 21], 60, SamplingParams(seed=4), SCHEMA),
]


async def replies(engine):
    generations = [engine.submit(request) for request in REQUESTS]
    return [[token.id async for output in each for token in output.tokens] for each in generations]


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening_addresses(*processes):
    sockets = [each for process in processes for each in process.net_connections("tcp")]
    return [ipaddress.ip_address(each.laddr.ip) for each in sockets if each.status == psutil.CONN_LISTEN]


def test_two_ranks_reply_as_one_does_and_come_back_together_when_one_dies(tmp_path):
    save_pair(tmp_path)
    config = EngineConfig(
        str(tmp_path / "target"),
        device="cuda" if torch.cuda.device_count() >= 2 else "cpu",
        dtype="float32",
        max_num_seqs=4,
        max_num_batched_tokens=32,
        speculative=SpeculativeConfig("draft_model", str(tmp_path / "draft"), adaptive=False, tree_nodes=9),
    )
    core = build_core(config)
    expected = [reply.ids for reply in generate(core, REQUESTS)]
    core.requests.close()

    async def scenario():
        engine = AsyncEngine(replace(config, tensor_parallel_size=2))
        await engine.start()
        try:
            assert await replies(engine) == expected
            driver = psutil.Process(engine.pid)
            [worker] = [
                child
                for child in driver.children()
                if "thinkgate.engine.distributed.worker" in child.cmdline()
            ]
            addresses = listening_addresses(driver, worker)
            assert addresses and all(address.is_loopback for address in addresses)

            worker.kill()  # While idle, when no collective would notice.
            await until(lambda: engine.restarts == 1 and engine.ready)
            assert is_dead(driver)
            assert await replies(engine) == expected
        finally:
            await engine.stop()

    asyncio.run(scenario())


def test_a_worker_ends_with_rank_0_even_if_no_one_signals_it():
    script = (
        "from thinkgate.engine.distributed.worker_process import WorkerProcess; "
        "WorkerProcess(1); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3], **pipes) as driver:
        driver.stdout.readline()
        [worker] = psutil.Process(driver.pid).children()
        driver.kill()
    asyncio.run(until(lambda: is_dead(worker)))
