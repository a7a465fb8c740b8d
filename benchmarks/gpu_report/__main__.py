"""Runs each part of the report in a process of its own, under its own time limit, and writes what they found.

    python -m benchmarks.gpu_report [--model FOLDER] [--draft FOLDER] [--peer URL] [--device cpu]

With no model it makes a random pair at the shapes of Qwen3-8B and 0.6B, which costs what the real pair costs and
agrees about as often. `--draft dflash`, `dflash2` or `dspark` makes a block drafter, which is never right. A peer
must already be serving the same model; the report gives vLLM's command for the same drafter.

For a closer look, `benchmarks.serving_speed` sweeps other workloads and draws plots, and `benchmarks.device_idle`
times other batch sizes.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Seconds for each. They run in turn, since each but the last two times something.
PARTS = {
    "model": 60,
    "stress": 150,
    "speed_with_drafts": 120,
    "speed_with_trees": 120,
    "speed": 90,
    "speed_int4": 180,
    "speed_fp8": 210,
    "speed_with_own_copy": 150,
    "speed_of_peer": 75,
    "idle": 90,
    "kernels": 30,
    "equality": 10,
    "tests": 300,
}
BLOCK_KINDS = ("dflash", "dflash2", "dspark")


def run_part(name, seconds, settings, output):
    """Its result, or how it failed."""
    result, log, started = output / f"{name}.json", output / f"{name}.log", time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.gpu_report.parts", name, json.dumps(settings), str(result)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_CACHE_DIR": settings["cache"]}
    with log.open("w") as file, psutil.Popen(command, stdout=file, stderr=file, env=environment) as process:
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            status = f"timed out after {seconds:g} s"
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    found = json.loads(result.read_text()) if result.exists() else {}
    result.unlink(missing_ok=True)
    print(f"{name}: {status}" + ("" if status == "passed" else f"; see {log}"), flush=True)
    return {"status": status, "seconds": round(time.perf_counter() - started, 1)} | found


def table(head, rows):
    return ["", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))]


def speed_table(parts):
    def row(part):
        cells = [
            f"{level['tokens_per_s']:,.0f} ({level['ttft_p50_ms'] or 0:,.0f})" for level in part["levels"]
        ]
        long = part["long_context"]
        last = f"{1000 / long['tpot_p50_ms']:,.0f} ({long['ttft_p50_ms']:,.0f})" if long else "does not fit"
        return [part["label"], *cells, last]

    clients = [str(level["clients"]) for level in parts[0]["levels"]]
    long = f"1, after a prompt of {parts[0]['long_tokens']:,}"
    return table(["Tokens/s (first token, ms), by clients", *clients, long], map(row, parts))


def markdown(report):
    lines = [report["model"].get("description", "")]
    if speeds := [part for part in report.values() if "levels" in part]:
        lines += speed_table(speeds)
    outcomes = ([name, part["status"], part.get("summary", "")] for name, part in report.items())
    lines += table(["Part", "Result", "Found"], outcomes)
    if rows := report.get("kernels", {}).get("rows"):
        lines += table(list(rows[0]), (row.values() for row in rows))
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a folder, or a model that is already downloaded")
    parser.add_argument(
        "--draft", help="a draft model, a head or a block drafter; by default, the model itself"
    )
    parser.add_argument("--peer", metavar="URL")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs a small version")
    parser.add_argument("--patience", type=float, help="multiplies the time limits, which suit an H100")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="all, if left out")
    parser.add_argument("--output", type=Path, default=Path("gpu-report"))
    args = parser.parse_args()
    if not args.model and args.draft not in (None, *BLOCK_KINDS):
        parser.error(f"with no --model, --draft can only be one of {', '.join(BLOCK_KINDS)}")
    args.output.mkdir(parents=True, exist_ok=True)
    patience, report = args.patience or (3 if args.device == "cpu" else 1), {}
    with tempfile.TemporaryDirectory() as work:
        settings = {"device": args.device, "peer": args.peer, "work": work, "random": not args.model}
        settings |= {"model": args.model or f"{work}/target"}
        settings |= {"draft": (args.draft or "self") if args.model else f"{work}/draft"}
        settings |= {"block_kind": None if args.model else args.draft}
        settings |= {"cache": f"{work}/kernels"}
        for name, seconds in PARTS.items():
            if name in ("model", *args.parts) and (args.peer or name != "speed_of_peer"):
                report[name] = run_part(name, patience * seconds, settings, args.output)
    (args.output / "report.json").write_text(json.dumps(report, indent=1))
    (args.output / "report.md").write_text(markdown(report))
    print(f"\n{markdown(report)}\nSaved in {args.output}.")
    sys.exit(any(part["status"] != "passed" for part in report.values()))


if __name__ == "__main__":
    main()
