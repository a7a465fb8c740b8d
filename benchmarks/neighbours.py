"""The soak's second part: what requests that are costly to serve, or to refuse, do to a steady stream.

The model is scripted and sleeps through each step, as a host does while a GPU works. The tokenizer is a real one,
since masks and biases cost by the vocabulary. A larger batch has slower steps whatever is in it, so each costly
request is compared with an ordinary one that has as many choices.
"""

import asyncio
import io
import json
import math
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path

import aiohttp
import psutil

from tests.support.scripted import Recital
from tests.support.serving import HERO, chat, serve_in_process
from thinkgate.engine.checkpoint import Checkpoint

PATH = "/v1/chat/completions"
FLAGS = ("--max-num-seqs=32", "--max-n=256", "--max-model-len=64K", "--disable-log-requests")
STEP_SECONDS = 0.02
MAX_RATIO = 3
SALTS = count()


def request(schema=None, **fields):
    body = chat("JSON", max_tokens=8, chat_template_kwargs={"enable_thinking": False}, **fields)
    return json.dumps(body | ({"structured_outputs": {"json": schema}} if schema else {})).encode()


def optional_properties(size, value):
    """New each time, so that no cache has it."""
    salt = next(SALTS)
    return {"type": "object", "properties": {f"p{salt}_{n}": value(n) for n in range(size)}}


def slow_schema():
    return optional_properties(
        2000, lambda n: {"type": "string", "pattern": f"^[a-z]{{1,{n % 40 + 1}}}-{n}$"}
    )


def large_schema():
    return optional_properties(100, lambda n: {"type": "string", "description": f"{n:03} " * 9700})


def long_pattern(repeats):
    return request({"type": "string", "pattern": "^z" + "a?b?" * repeats + "$"})


@dataclass(frozen=True)
class Input:
    name: str
    body: Callable[[], bytes]
    choices: int = 1
    clients: int = 1
    leave_after: float | None = None
    then: Callable[[], bytes] | None = None
    """A request that is sent a second after these, or once they have left. Its time is reported."""


def inputs(vocab_size):
    bias = {str(token): -0.01 for token in range(min(150_000, vocab_size))}
    integers, strings = (lambda n: {"type": "integer"}), (lambda n: {"type": "string"})
    return (
        Input("a pattern of 20,000 repeats", lambda: long_pattern(20_000)),
        Input("a pattern of 30,000 repeats", lambda: long_pattern(30_000)),
        Input(f"a bias on {len(bias):,} tokens, n 16", lambda: request(logit_bias=bias, n=16), 16),
        Input(
            "2,000 optional properties, n 16", lambda: request(optional_properties(2000, integers), n=16), 16
        ),
        Input(
            "a slow schema, n 256, then plain text", lambda: request(slow_schema(), n=256), 256, then=request
        ),
        Input(
            "16 slow schemas abandoned, then one",
            lambda: request(slow_schema()),
            clients=16,
            leave_after=1,
            then=lambda: request(slow_schema()),
        ),
        Input("a 3.9 MB schema, n 128", lambda: request(large_schema(), n=128), 128),
        Input(
            "16 MB of [], under an unknown key",
            lambda: request()[:-1] + b', "x": [' + b"[]," * 5_500_000 + b"0]}",
        ),
        Input(
            "a million values, which is legal",
            lambda: request()[:-1] + b', "x": [' + b"0," * 1_000_000 + b"0]}",
        ),
        Input("5,000 properties", lambda: request(optional_properties(5000, strings))),
        Input(
            "3,000 prefixItems",
            lambda: request({"type": "array", "prefixItems": [{"type": "integer"}] * 3000}),
        ),
    )


class Stream:
    """A client that reads one long reply, and notes when each chunk arrives."""

    def __init__(self):
        self.arrivals = []

    async def read(self, session):
        body = chat("Hello", stream=True, ignore_eos=True, return_token_ids=True)
        async with session.post(PATH, json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    self.arrivals.append(time.monotonic())

    async def gaps_during(self, work):
        """The result of `work`, and the gaps until two chunks after it."""
        first = len(self.arrivals) - 1
        result = await work
        await self.until(len(self.arrivals) + 2)
        return result, [later - earlier for earlier, later in pairwise(self.arrivals[first:])]

    async def until(self, chunks):
        async with asyncio.timeout(120):
            while len(self.arrivals) < chunks:
                await asyncio.sleep(0.02)


async def post(session, body, patience=None, delay=0):
    """The status, or None if the client left, and the seconds."""
    await asyncio.sleep(delay)
    start = time.monotonic()
    with suppress(TimeoutError):
        async with asyncio.timeout(patience), session.post(PATH, data=io.BytesIO(body)) as response:
            await response.read()
            return response.status, time.monotonic() - start
    return None, time.monotonic() - start


async def run_case(session, stream, case, ordinary):
    """Each request's status and seconds, and the stream's gaps meanwhile. Bodies are built off the clock."""
    bodies = [request(HERO, n=case.choices) if ordinary else case.body() for _ in range(case.clients)]
    followers = [request(HERO) if ordinary else case.then()] if case.then else []
    await asyncio.sleep(0.1)
    await stream.until(len(stream.arrivals) + 2)
    posts = [post(session, body, case.leave_after) for body in bodies]
    posts += [post(session, body, delay=(case.leave_after or 0) + 1) for body in followers]
    return await stream.gaps_during(asyncio.gather(*posts))


def p99(gaps):
    return sorted(gaps)[math.ceil(len(gaps) * 0.99) - 1]


async def measure(url, cases, memory):
    """Prints the table. True if no request was a 5xx, and the gaps are within the ratio."""
    stream, usual, costly, statuses = Stream(), [], [], set()
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        await post(session, request(HERO))
        reading = asyncio.create_task(stream.read(session))
        await stream.until(20)
        _, alone = await stream.gaps_during(asyncio.sleep(3))
        print(f"At rest the server's processes hold {memory[-1]:.0f} MB.")
        print(f"{'input':40} status  seconds  peak MB  worst gap, ms  beside ordinary ones")
        for case in cases:
            _, ordinary_gaps = await run_case(session, stream, case, ordinary=True)
            first_sample = len(memory) - 1
            outcomes, gaps = await run_case(session, stream, case, ordinary=False)
            usual += ordinary_gaps
            costly += gaps
            statuses |= {status for status, _ in outcomes}
            (status, seconds), peak = outcomes[-1], max(memory[first_sample:])
            worst = f"{max(gaps) * 1e3:14.0f} {max(ordinary_gaps) * 1e3:21.0f}"
            print(f"{case.name:40} {status:6} {seconds:8.1f} {peak:8.0f} {worst}", flush=True)
        reading.cancel()
    for name, gaps in (
        ("alone", alone),
        ("beside ordinary requests", usual),
        ("beside the costly ones", costly),
    ):
        print(
            f"The stream {name}: worst gap {max(gaps) * 1e3:.0f} ms, 99th percentile {p99(gaps) * 1e3:.0f} ms"
        )
    ratios = (max(costly) / max(usual), p99(costly) / p99(usual))
    print(f"Costly over ordinary: {ratios[0]:.1f} times at worst, {ratios[1]:.1f} at the 99th percentile")
    return max(ratios) <= MAX_RATIO and all((status or 0) < 500 for status in statuses)


class MemoryCap(threading.Thread):
    """Kills the server once its processes hold more than the cap together. Shared pages count once."""

    def __init__(self, pid, megabytes):
        super().__init__(daemon=True)
        self.server, self.cap, self.samples = psutil.Process(pid), megabytes, [0]

    def run(self):
        while self.server.is_running() and self.samples[-1] <= self.cap:
            with suppress(psutil.Error):
                processes = [self.server, *self.server.children(recursive=True)]
                self.samples.append(sum(process.memory_full_info().pss for process in processes) / 1e6)
            time.sleep(0.5)
        with suppress(psutil.Error):
            self.server.kill()
            print(
                f"FAILED: the server held {self.samples[-1]:.0f} MB, and the cap is {self.cap}.", flush=True
            )


def run(tokenizer, megabytes, only=""):
    checkpoint = Checkpoint.find(tokenizer, weights=False)
    with tempfile.TemporaryDirectory() as folder:
        for path in checkpoint.folder.iterdir():
            Path(folder, path.name).symlink_to(path.resolve())
        model = Recital(
            (("JSON", '{"name": "Ada", "age": 36}'), ("", "Hello there.")), step_seconds=STEP_SECONDS
        )
        cases = [case for case in inputs(checkpoint.config_fields["vocab_size"]) if only in case.name]
        with serve_in_process(Path(folder), model, *FLAGS) as (process, url):
            memory = MemoryCap(process.pid, megabytes)
            memory.start()
            try:
                passed = asyncio.run(measure(url, cases, memory.samples))
            except (aiohttp.ClientError, TimeoutError) as error:
                passed = False
                print(f"FAILED: {error!r}. The server's log ends:\n{Path(folder, 'log').read_text()[-2000:]}")
        return passed and "Traceback" not in Path(folder, "log").read_text()
