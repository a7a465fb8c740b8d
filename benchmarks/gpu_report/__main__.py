"""Runs each part of the report in a process of its own, under its own time limit, and writes what they found.

    python -m benchmarks.gpu_report [--model FOLDER] [--draft FOLDER] [--peer URL] [--device cpu]

With no model it makes a random one at the shapes of Qwen3-8B, with a draft at those of Qwen3-0.6B. Those cost
what the real ones cost, but the draft is never right. `--draft dflash`, `dflash2` or `dspark` makes it a block
drafter. A peer must already be serving the same model; the report gives vLLM's command for the same drafter.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

# Stages run in turn, and the parts of one stage at once. The limits add up to under eight minutes.
STAGES = [
    {"model": 45},
    {"tests": 135, "self_check": 135, "equality": 135},
    {"stress": 70},
    {"speed": 60},
    {"speed_with_drafts": 70},
    {"speed_of_peer": 45},
    {"idle": 45},
]
BLOCK_KINDS = ("dflash", "dflash2", "dspark")


def run_part(name, seconds, settings, output):
    """Its result, or how it failed."""
    result, log, started = output / f"{name}.json", output / f"{name}.log", time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.gpu_report.parts", name, json.dumps(settings), str(result)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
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


def markdown(report):
    speeds = {name: part["levels"] for name, part in report.items() if "levels" in part}
    lines = [report["model"].get("description", ""), ""]
    if speeds:
        clients = [level["clients"] for level in next(iter(speeds.values()))]
        lines += [f"| Tokens/s (first token, ms), by clients | {' | '.join(map(str, clients))} |"]
        lines += ["|---" * (1 + len(clients)) + "|"]
        for name, levels in speeds.items():
            cells = (f"{level['tokens_per_s']:,.0f} ({level['ttft_p50_ms'] or 0:,.0f})" for level in levels)
            lines += [f"| {report[name]['label']} | {' | '.join(cells)} |"]
    lines += ["", "| Part | Result | Found |", "|---|---|---|"]
    lines += [f"| {name} | {part['status']} | {part.get('summary', '')} |" for name, part in report.items()]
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
    parser.add_argument("--output", type=Path, default=Path("gpu-report"))
    args = parser.parse_args()
    if not args.model and args.draft not in (None, *BLOCK_KINDS):
        parser.error(f"with no --model, --draft can only be one of {', '.join(BLOCK_KINDS)}")
    args.output.mkdir(parents=True, exist_ok=True)
    patience, report = args.patience or (3 if args.device == "cpu" else 1), {}
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor() as pool:
        settings = {"device": args.device, "peer": args.peer, "work": work, "random": not args.model}
        settings |= {"model": args.model or f"{work}/target"}
        settings |= {"draft": (args.draft or "self") if args.model else f"{work}/draft"}
        settings |= {"block_kind": None if args.model else args.draft}
        for stage in STAGES:
            names = [name for name in stage if args.peer or name != "speed_of_peer"]
            runs = [
                pool.submit(run_part, name, patience * stage[name], settings, args.output) for name in names
            ]
            report |= {name: run.result() for name, run in zip(names, runs, strict=True)}
    (args.output / "report.json").write_text(json.dumps(report, indent=1))
    (args.output / "report.md").write_text(markdown(report))
    print(f"\n{markdown(report)}\nSaved in {args.output}.")
    sys.exit(any(part["status"] != "passed" for part in report.values()))


if __name__ == "__main__":
    main()
