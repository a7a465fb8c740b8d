"""Host time and memory at ten times the usual prompt, output and client count.

    python -m benchmarks.server_scaling

The server and the engine are the real ones, with a draft and a schema. The model costs the same for every token, so
what grows is the host's work. Time is the CPU time of both processes for one wave of clients. Memory is their peak
above what they held before it. Linear growth is a ratio of 10 at most.
"""

import asyncio
import itertools
import os
import tempfile
from pathlib import Path

import aiohttp
import psutil

from tests.support.canned import endless_thinker
from tests.support.serving import chat, serve_in_process, write_model

FLAGS = (
    *("--draft=scripted", "--speculative-config.adaptive=false", "--max-model-len=16K"),
    *("--kv-cache-memory-bytes=8M", "--disable-log-requests"),
)
# Prompt tokens, reasoning tokens and clients.
LOADS = {
    "usual": (1000, 500, 16),
    "10 x prompt": (10_000, 500, 16),
    "10 x output": (1000, 5000, 16),
    "10 x clients": (1000, 500, 160),
}
SCHEMA = {"type": "object", "properties": {"done": {"const": True}}, "required": ["done"]}
SALTS = itertools.count()


async def wave(url, processes, prompt, output, clients):
    def held():
        return sum(process.memory_info().rss for process in processes)

    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    async def client(session):
        body = chat("Step" * prompt, structured_outputs={"json": SCHEMA}, thinking_token_budget=output)
        body |= {"stream": True, "max_tokens": output + 100, "cache_salt": str(next(SALTS))}
        async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
            text = await response.read()
        assert text.count(b"Step") == output and b'"finish_reason":"stop"' in text, text[-400:]

    before, start = held(), spent()
    peak, connector = before, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        running = asyncio.gather(*(client(session) for _ in range(clients)))
        while not running.done():
            await asyncio.wait([running], timeout=0.05)
            peak = max(peak, held())
        running.result()
    return spent() - start, (peak - before) / 1e6


def main():
    # On a large batch torch starts threads, and their spinning would count as the host's work.
    os.environ["OMP_NUM_THREADS"] = "1"
    results = {}
    print("load          CPU seconds  ratio  memory, MB  ratio")
    for name, load in LOADS.items():
        # A fresh server for each, since freed memory stays with a process and would hide the next peak.
        with (
            tempfile.TemporaryDirectory() as folder,
            serve_in_process(write_model(Path(folder)), endless_thinker, *FLAGS) as (process, url),
        ):
            server = psutil.Process(process.pid)
            processes = [server, *server.children()]
            asyncio.run(wave(url, processes, 10, 10, 1))
            seconds, megabytes = results[name] = asyncio.run(wave(url, processes, *load))
        usual = results["usual"]
        print(
            f"{name:13} {seconds:11.2f} {seconds / usual[0]:6.1f} {megabytes:11.1f} {megabytes / usual[1]:6.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
