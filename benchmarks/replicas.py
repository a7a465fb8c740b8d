"""Two replicas on a local Ray cluster: `python -m benchmarks.replicas [--flags "MODEL ..."]`.

Compares prefix-cache hits under our routing and Serve's own, checks that a client who leaves frees its
sequence, and kills a replica under load. Exits 1 if any of that goes wrong. Needs the `ray` extra.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

CONFIG = Path(__file__).parent.parent / "docker" / "ray-serve.yaml"
DOCUMENTS, QUESTIONS, CLIENTS = 24, 4, 4
WORDS = ("river", "stone", "north", "market", "winter", "letter", "road", "king", "ship", "bread")


@contextmanager
def local_cluster() -> Iterator[None]:
    """A cluster that listens on loopback and calls no other host."""
    with tempfile.TemporaryDirectory() as home:
        # With no cluster file in its home, Ray asks the clouds' metadata services, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        # The last is Ray's switch for a single node on loopback, on Linux too.
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray
        from ray import serve

        ray.init(
            "local", num_cpus=4, include_dashboard=False, object_store_memory=1 << 28, log_to_driver=False
        )
        try:
            yield
        finally:
            serve.shutdown()
            ray.shutdown()


def deploy(flags: str, routing: str, port: int) -> None:
    """The shipped config file, with these flags and two replicas, applied as `serve run` applies it."""
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    config = yaml.safe_load(CONFIG.read_text())
    (application,) = config["applications"]
    config["http_options"]["port"] = port
    application["args"] = {"flags": flags, "routing": routing}
    for deployment in application["deployments"]:
        scaling = deployment["autoscaling_config"]
        scaling["max_replicas"] = scaling["min_replicas"]
    serve.shutdown()
    serve.start(http_options=config["http_options"])
    _get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))
    wait_until_running()


def wait_until_running() -> None:
    from ray import serve

    for _ in range(600):
        status = serve.status().applications["thinkgate"]
        if status.status == "DEPLOY_FAILED":
            sys.exit(f"The deployment failed: {status}")
        if status.status == "RUNNING" and status.deployments["Replica"].replica_states == {"RUNNING": 2}:
            return
        time.sleep(1)
    sys.exit("Two replicas were not running after ten minutes.")


def chat(model: str, prompt: str, tokens: int, **fields: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt}]
    return {"model": model, "messages": messages, "max_tokens": tokens, "ignore_eos": True, **fields}


async def cached_share(http: httpx.AsyncClient, model: str) -> float:
    """Each document is asked about several times, in a shuffled order."""
    rng = random.Random(0)
    documents = [" ".join(rng.choices(WORDS, k=300)) for _ in range(DOCUMENTS)]
    prompts = [f"{document}\nQuestion {n}?" for n in range(QUESTIONS) for document in documents]
    rng.shuffle(prompts)
    tokens: Counter[str] = Counter()

    async def client() -> None:
        while prompts:
            reply = await http.post("/v1/chat/completions", json=chat(model, prompts.pop(), 2))
            usage = reply.raise_for_status().json()["usage"]
            tokens.update(all=usage["prompt_tokens"], cached=usage["prompt_tokens_details"]["cached_tokens"])

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return tokens["cached"] / tokens["all"]


async def per_replica(http: httpx.AsyncClient, name: str) -> dict[str, float]:
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {s.labels["replica"]: s.value for family in families for s in family.samples if s.name == name}


async def stream(http: httpx.AsyncClient, model: str, tokens: int, started: asyncio.Event) -> str:
    """How a stream ended: "finished", "error" with a message, or "broken"."""
    ending = "broken"
    body = chat(model, "Tell a story.", tokens, stream=True)
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith(("data: {", "{")):
                chunk = json.loads(line.removeprefix("data: "))
                if chunk.get("error", {}).get("message"):
                    ending = "error"
                elif chunk["choices"][0]["finish_reason"]:
                    ending = "finished"
                started.set()
    return ending


async def open_streams(http: httpx.AsyncClient, model: str, tokens: int) -> list[asyncio.Task[str]]:
    started = [asyncio.Event() for _ in range(8)]
    streams = [asyncio.create_task(stream(http, model, tokens, event)) for event in started]
    await asyncio.wait_for(asyncio.gather(*(event.wait() for event in started)), 300)
    await asyncio.sleep(1)  # Until the engines have reported them.
    return streams


def replicas_of(deployment: str) -> list[dict[str, Any]]:
    from ray.serve.context import _get_global_client

    application = _get_global_client().get_serve_details()["applications"]["thinkgate"]
    return application["deployments"][deployment]["replicas"]


async def hop_cost(http: httpx.AsyncClient, model: str) -> None:
    """The CPU time that the front spends on each chunk, over eight streams."""

    async def chunks() -> int:
        reply = await http.post("/v1/chat/completions", json=chat(model, "Tell a story.", 200, stream=True))
        return reply.raise_for_status().text.count("data: {")

    front = psutil.Process(replicas_of("Front")[0]["pid"])
    before = sum(front.cpu_times()[:2])
    count = sum(await asyncio.gather(*(chunks() for _ in range(8))))
    print(
        f"The front's CPU time for each chunk: {1e3 * (sum(front.cpu_times()[:2]) - before) / count:.2f} ms"
    )


async def leave(http: httpx.AsyncClient, model: str) -> bool:
    streams = await open_streams(http, model, 4000)
    before = sum((await per_replica(http, "thinkgate:num_requests_running")).values())
    for task in streams:
        task.cancel()
    await asyncio.sleep(5)
    after = sum((await per_replica(http, "thinkgate:num_requests_running")).values())
    print(f"Sequences running: {before:.0f} with 8 clients, {after:.0f} five seconds after they left")
    return (before, after) == (8, 0)


async def kill_one(http: httpx.AsyncClient, model: str) -> bool:
    streams = await open_streams(http, model, 400)
    running = await per_replica(http, "thinkgate:num_requests_running")
    victim = replicas_of("Replica")[0]
    process = psutil.Process(victim["pid"])
    children = process.children(recursive=True)
    process.kill()
    endings = Counter(await asyncio.gather(*streams))
    later = Counter(await asyncio.gather(*(stream(http, model, 8, asyncio.Event()) for _ in range(8))))
    await asyncio.to_thread(wait_until_running)
    orphans = [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    held = int(running[victim["replica_id"]])
    print(f"Killed the replica that held {held} of 8 streams: {dict(endings)}. The next 8: {dict(later)}.")
    print(f"Serve replaced it. Processes left behind: {len(orphans)}")
    return (
        0 < held < 8
        and endings == {"error": held, "finished": 8 - held}
        and later == {"finished": 8}
        and not orphans
    )


async def measure(url: str, with_failures: bool) -> tuple[float, bool]:
    async with httpx.AsyncClient(base_url=url, timeout=600) as http:
        model = (await http.get("/v1/models")).raise_for_status().json()["data"][0]["id"]
        share = await cached_share(http, model)
        if not with_failures:
            return share, True
        await hop_cost(http, model)
        return share, all([await leave(http, model), await kill_one(http, model)])


def main() -> int:
    parser = argparse.ArgumentParser(description="Two replicas on a local Ray cluster.")
    default = "HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --kv-cache-memory-bytes 2G"
    parser.add_argument("--flags", default=default, help="of each replica (default: %(default)s)")
    parser.add_argument("--also", metavar="COMMAND", help="a check to run last; {url} is the cluster's URL")
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, shares = f"http://127.0.0.1:{port}", {}
    with local_cluster():
        for routing in ("load", "affinity"):
            deploy(args.flags, routing, port)
            shares[routing], passed = asyncio.run(measure(url, with_failures=routing == "affinity"))
            print(f"Prompt tokens found in a cache, routing by {routing}: {shares[routing]:.1%}", flush=True)
        if args.also:
            passed &= not subprocess.call(shlex.split(args.also.replace("{url}", url)))
    return 0 if passed and shares["affinity"] > shares["load"] else 1


if __name__ == "__main__":
    sys.exit(main())
