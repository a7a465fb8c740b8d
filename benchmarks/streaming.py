"""How many tokens the HTTP side streams for each second of its own CPU time, to 128 clients.

    python -m benchmarks.streaming

The engine is canned and runs in its own process, as always. The figure is the server process's alone: reading the
engine's reports, decoding, metrics, JSON and the sockets. One token a step is the worst case. The target is 20,000.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import aiohttp
import psutil

from tests.support.canned import Canned
from tests.support.serving import chat, serve_in_process, write_model


async def count_chunks(url, path, body, clients):
    async def client(session):
        async with session.post(path, json=body, raise_for_status=True) as response:
            return (await response.read()).count(b"\n\n")

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(client(session) for _ in range(clients))))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--step-ms", type=float, default=20, help="long enough that steps are not merged")
    args = parser.parse_args()
    print("route                 tokens a step  tokens an event  tokens per CPU second")
    for tokens_a_step in (1, 4):
        build = Canned("Step the name, the age. ", tokens_a_step, args.step_ms / 1000)
        tokens = args.steps * tokens_a_step
        options = {"stream": True, "ignore_eos": True}
        bodies = {
            "/v1/chat/completions": chat(max_tokens=tokens, **options),
            "/v1/responses": {"input": "Count.", "max_output_tokens": tokens, **options},
        }
        with (
            tempfile.TemporaryDirectory() as folder,
            serve_in_process(write_model(Path(folder)), build, f"--max-model-len={tokens + 64}") as (
                process,
                url,
            ),
        ):
            server = psutil.Process(process.pid)
            for path, body in bodies.items():
                before = sum(server.cpu_times()[:2])
                chunks = asyncio.run(count_chunks(url, path, body, args.clients))
                seconds, total = sum(server.cpu_times()[:2]) - before, tokens * args.clients
                print(
                    f"{path:21} {tokens_a_step:13} {total / chunks:16.2f} {total / seconds:22,.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
