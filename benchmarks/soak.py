"""Mixed requests from many clients, and then costly ones beside a steady stream.

    python -m benchmarks.soak [--part mixed|neighbours]

The server and the engine are the real ones; the model is scripted.

mixed: 20,000 requests from 128 clients, with a small KV cache, disconnects, bad requests and three kills. Fails unless
each ends in a valid answer, `length` or a clear error, every block is free at the end, and memory is flat over the
second half.

neighbours: the inputs of neighbours.py, under a memory cap. Fails unless the stream's worst and 99th-percentile gaps
stay within three times those beside ordinary requests.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import jsonschema
import psutil
from tqdm import tqdm

from benchmarks import neighbours
from tests.support.scripted import Recital
from tests.support.serving import (
    CITY,
    HERO,
    HERO_FORMAT,
    REPLIES,
    WEATHER,
    chat,
    metric,
    serve_in_process,
    write_model,
)

FLAGS = ("--draft=scripted", "--spec-tokens=3", "--max-model-len=256", "--max-num-seqs=64")
KV_BYTES = 24_000
KILLS = (0.1, 0.2, 0.3)
FLAT_MEGABYTES = 16
HANG_SECONDS = 300
GOOD = (
    chat("A hero.", response_format=HERO_FORMAT),
    chat("A hero.", response_format=HERO_FORMAT, n=2, temperature=0.8),
    chat("A hero.", response_format=HERO_FORMAT, max_tokens=20),
    chat("A hero.", response_format=HERO_FORMAT, logprobs=True, top_logprobs=2),
    chat("Oslo?", tools=[WEATHER], parallel_tool_calls=False),
    chat("Count.", stop="three"),
    chat("Count."),
    chat("ponder", max_tokens=40),
)
BAD = (
    chat(temperature=-1),
    chat("x" * 300),
    chat(response_format={"type": "json_schema", "json_schema": {"schema": {"type": "strin"}}}),
    chat(structured_outputs={"regex": "("}),
    chat(tools=[WEATHER], tool_choice={"type": "function", "function": {"name": "other"}}),
)
VALIDATORS = {"hero": jsonschema.Draft202012Validator(HERO), "city": jsonschema.Draft202012Validator(CITY)}


def outcome_of(body, chunks):
    if error := next((chunk["error"] for chunk in chunks if "error" in chunk), None):
        return "engine down" if error["code"] == "unavailable" and error["message"] else f"WRONG {error}"
    finishes = []
    for index in range(body.get("n", 1)):
        choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        parts = [choice.get("delta") or choice.get("message") or {} for choice in choices]
        finishes.append(choices[-1]["finish_reason"])
        calls = [call["function"]["arguments"] for part in parts for call in part.get("tool_calls", ())]
        if finishes[-1] == "stop" and "response_format" in body:
            VALIDATORS["hero"].validate(json.loads("".join(part.get("content") or "" for part in parts)))
        for arguments in calls:
            VALIDATORS["city"].validate(json.loads(arguments))
        if finishes[-1] is None or bool(calls) != ("tools" in body):
            return f"WRONG finish {finishes[-1]} with {len(calls)} calls"
    return "length" if "length" in finishes else "valid"


async def ask(session, rng):
    bad = rng.random() < 0.1
    body = rng.choice(BAD if bad else GOOD) | {
        "stream": rng.random() < 0.5,
        "cache_salt": str(rng.randrange(50)),
    }
    leaves = not bad and rng.random() < 0.1
    try:
        async with (
            asyncio.timeout(rng.random() / 2 if leaves else HANG_SECONDS),
            session.post("/v1/chat/completions", json=body) as response,
        ):
            text = await response.text()
        if response.status == 400 and bad and json.loads(text)["error"]["message"]:
            return "refused"
        if response.content_type != "text/event-stream":
            return outcome_of(body, [json.loads(text)])
        assert text.endswith("data: [DONE]\n\n")
        return outcome_of(
            body, [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
        )
    except TimeoutError:
        return "left" if leaves else "WRONG hung"
    except Exception as error:
        return f"WRONG {error!r:.200}"


async def soak(url, server, requests, clients):
    outcomes, memory = Counter(), []
    kills, lock = [int(requests * share) for share in KILLS], asyncio.Lock()
    samples = range(requests // 2, requests, requests // 20)
    numbers, progress = iter(range(requests)), tqdm(total=requests, disable=None)

    async def until_ready(session):
        while True:
            async with session.get("/health") as response:
                if response.ok:
                    return
            await asyncio.sleep(1)

    async def kill_or_sample(session, number):
        async with lock:
            await until_ready(session)
            engine = next(
                child for child in server.children() if "thinkgate.engine.process.main" in child.cmdline()
            )
            if number in samples:
                memory.append([process.memory_info().rss / 1e6 for process in (server, engine)])
                return
            engine.kill()
            while engine.is_running():
                await asyncio.sleep(0.1)

    async def client(session):
        for number in numbers:
            if number in kills or number in samples:
                await kill_or_sample(session, number)
            outcome = await ask(session, random.Random(number))
            outcomes[outcome] += 1
            progress.update()
            if outcome == "engine down":
                await until_ready(session)

    timeout, connector = aiohttp.ClientTimeout(), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
        await asyncio.sleep(3)
        async with session.get("/metrics") as response:
            return outcomes, memory, await response.text()


def run_mixed(requests, clients):
    flags = (*FLAGS, f"--kv-cache-memory-bytes={KV_BYTES}", "--disable-log-requests")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve_in_process(write_model(Path(folder)), Recital(REPLIES), *flags) as (process, url),
    ):
        outcomes, memory, metrics = asyncio.run(soak(url, psutil.Process(process.pid), requests, clients))
        log = (Path(folder) / "log").read_text()
    left = {
        name: metric(metrics, name)
        for name in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    }
    restarts, growth = metric(metrics, "engine_restarts_total"), []
    print(f"outcomes: {dict(outcomes.most_common())}\nat the end: {left}")
    print(f"restarts: {restarts:.0f}, preemptions: {metric(metrics, 'num_preemptions_total'):.0f}")
    for name, series in zip(("server", "engine"), zip(*memory, strict=True), strict=True):
        growth.append(series[-1] - series[0])
        print(f"{name} memory over the second half, MB: {' '.join(f'{value:.1f}' for value in series)}")
    wrong = any(outcome.startswith("WRONG") for outcome in outcomes) or "Traceback" in log
    if wrong or any(left.values()) or restarts != len(KILLS) or max(growth) > FLAT_MEGABYTES:
        print(f"FAILED. The server's log ends:\n{log[-3000:]}")
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--part", choices=("mixed", "neighbours"), help="default: both")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="for neighbours; no weights are read"
    )
    parser.add_argument("--memory-cap", type=int, default=3000, metavar="MB", help="for neighbours")
    parser.add_argument(
        "--only", default="", metavar="WORDS", help="the inputs of neighbours with this in their names"
    )
    args = parser.parse_args()
    # The scripted model needs no more, and idle threads that spin would take the core of the HTTP process.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    passed = args.part == "neighbours" or run_mixed(args.requests, args.clients)
    passed &= args.part == "mixed" or neighbours.run(args.tokenizer, args.memory_cap, args.only)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
