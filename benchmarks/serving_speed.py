"""Tokens a second and first-token time over HTTP, with each way of drafting, beside any other server.

    python -m benchmarks.serving_speed MODEL --draft MODEL [--peers URL ...] [more flags for the server]

`think` reasons at length and gives a small object, `free` is the same with no schema, and `extract` reads a long
prompt, reasons briefly and gives a large object. A peer must already be serving the same model.
"""

import argparse
import asyncio
import time
from pathlib import Path

from benchmarks.model_server import serving
from thinkgate.server.bench.load import Target, sweep
from thinkgate.server.bench.results import plot, table
from thinkgate.server.bench.workload import Workload


def closed(**fields):
    properties = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in fields.items()}
    return {"type": "object", "properties": properties, "required": [*fields], "additionalProperties": False}


LINE = closed(
    line="integer", description="string", quantity="integer", unit_price="number", taxable="boolean"
)
INVOICE = closed(
    invoice_number="string",
    issue_date="string",
    vendor=closed(name="string", city="string"),
    currency={"enum": ["USD", "EUR", "GBP"]},
    items={"type": "array", "items": LINE},
    total="number",
    paid="boolean",
)
SAMPLING = {"max_tokens": 1500, "extra_body": {"top_k": 20, "top_p": 0.95}}
JOBS = {
    "think": Workload(("Create a hero. [long]",), context_words=60, **SAMPLING),
    "free": Workload(("Create a hero. [long]",), None, 60, **SAMPLING),
    "extract": Workload(("Extract the invoice. [brief]",), INVOICE, 400, **SAMPLING),
}
DRAFTING = {
    "no drafter": None,
    "draft": {},
    "draft, unmasked and unforced": {"mask_drafts": False, "forced_tokens": False},
}


def run(url, workload, clients, rounds, label):
    return asyncio.run(sweep(Target(url, None, None, 3600), workload, clients, rounds, label))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--peers", nargs="+", default=[], metavar="URL")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32, 64, 256])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="where to draw a plot for each job")
    arguments, flags = parser.parse_known_args()
    results = {job: [] for job in arguments.jobs}

    def measure(url, label):
        for job, runs in results.items():
            runs.append(run(url, JOBS[job], arguments.clients, arguments.rounds, label))

    for label, options in DRAFTING.items():
        started = time.perf_counter()
        speculative = None if options is None else {"model": arguments.draft} | options
        with serving(arguments.model, *flags, speculative=speculative) as url:
            run(url, Workload(max_tokens=16), [], 1, label)
            print(f"{label}: {time.perf_counter() - started:.1f} s from start to first reply", flush=True)
            measure(url, label)
    for url in arguments.peers:
        measure(url, url)
    for job, runs in results.items():
        print(f"\n{job}\n{table(runs)}")
        if arguments.plots:
            arguments.plots.mkdir(parents=True, exist_ok=True)
            plot(runs, arguments.plots / f"{job}.png")


if __name__ == "__main__":
    main()
