"""The report's parts. Each returns what it found, with a one-line summary, and whether it passed."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import takewhile
from operator import eq
from pathlib import Path
from types import SimpleNamespace

import httpx

ROOT = Path(__file__).parents[2]
GPU_TESTS = [
    "tests/engine/kernels",
    "tests/engine/cuda_simulation/test_self_check.py",
    "tests/engine/startup/test_load.py",
]
GPU_TESTS += ["--ignore=tests/engine/kernels/cpu", "--ignore=tests/engine/kernels/gpu/test_compilation.py"]
# In 16 bits, rounding flips a near-tie now and then. A fault flips most tokens.
LEAST_AGREEMENT = {"cuda": 0.9, "cpu": 1.0}
CLIENTS = {"cuda": [1, 8, 32, 64, 256], "cpu": [1, 8]}
LONG_CONTEXT = {"cuda": 16_000, "cpu": 2_000}


def model(run):
    import torch
    import triton

    from benchmarks.gpu_report.random_model import save_random_pair
    from thinkgate.engine.execution.devices import choose_device
    from thinkgate.engine.execution.platform import platform_for

    name = platform_for(choose_device(run.device)).name
    if run.random:
        save_random_pair(Path(run.model), Path(run.draft), run.device, run.block_kind)
    what = "Random weights" if run.random else f"{Path(run.model).name} with the draft {Path(run.draft).name}"
    description = f"{what}, on {name}, with torch {torch.__version__} and Triton {triton.__version__}."
    if run.draft == "self":
        return {"description": description}, True
    drafter = drafter_of(run)
    keys = {key: getattr(drafter, key) for key in ("method", "model", "num_speculative_tokens")}
    peer = f"vllm serve {run.model} --max-model-len 20000 --reasoning-parser qwen3"
    peer += f" --speculative-config '{json.dumps(keys)}'"
    summary = f"{drafter.method}, {drafter.num_speculative_tokens} drafts" + f"; for a peer: `{peer}`" * (
        not run.random
    )
    return {"description": description, "summary": summary}, True


def drafter_of(run):
    """As `--draft` would choose it."""
    from thinkgate.engine.checkpoint import Checkpoint
    from thinkgate.engine.config import SpeculativeConfig
    from thinkgate.engine.spec_decode.methods import AUTO, OWN_LENGTH
    from thinkgate.engine.startup.draft_recognition import resolve

    if run.draft == "self":
        return SpeculativeConfig("self")
    return resolve(SpeculativeConfig(AUTO, run.draft, None, OWN_LENGTH), Checkpoint.find(run.model), None)


def tests(run):
    paths = GPU_TESTS if run.device == "cuda" else ["tests/engine/kernels/gpu/test_elementwise.py"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *paths], cwd=ROOT, capture_output=True, text=True
    )
    print(done.stdout, done.stderr)
    return {"summary": done.stdout.strip().rpartition("\n")[2]}, done.returncode == 0


def serving(run, draft, *flags, model=None):
    """With no --max-model-len, so that the context is as long as this GPU can hold."""
    from benchmarks import model_server

    return model_server.serving(model or run.model, "--device", run.device, "--draft", draft, *flags)


def stress(run):
    """The first start, which compiles and tunes."""
    started = time.perf_counter()
    with serving(run, run.draft) as url:
        seconds, requests = time.perf_counter() - started, "50" if run.device == "cuda" else "8"
        command = [ROOT / "docker/stress.sh", url, "--requests", requests, "--parallel", "16"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    summary = f"{done.stdout.splitlines()[-1]}; the first start took {seconds:.0f} s"
    return {"cold_start_seconds": seconds, "summary": summary}, done.returncode == 0


def root_of(url):
    return url.rstrip("/").removesuffix("/v1")


def tokens_a_step(url):
    """Since the server started, from the counters that vLLM and thinkgate both have. None if it has none."""
    metrics = httpx.get(f"{root_of(url)}/metrics").text
    accepted, steps = (
        sum(
            map(
                float,
                re.findall(rf"^\w+:spec_decode_num_{name}_total(?:{{.*}})? (\S+)$", metrics, re.MULTILINE),
            )
        )
        for name in ("accepted_tokens", "drafts")
    )
    return 1 + accepted / steps if steps else None


def sweep(run, url, label):
    from benchmarks import serving_speed

    job = serving_speed.JOBS["think"]
    name = {"type": "string", "maxLength": 40}  # Random weights would never end it.
    schema = job.schema | {"properties": job.schema["properties"] | {"name": name}}
    job = replace(job, schema=schema, max_tokens=800 if run.device == "cuda" else 260)
    levels = serving_speed.run(url, job, CLIENTS[run.device], 1, label).levels
    valid = sum(round(level.valid_share * level.requests) for level in levels)
    found = {"label": label, "levels": list(map(asdict, levels)), "tokens_a_step": tokens_a_step(url)}
    found["summary"] = f"{valid} of {sum(CLIENTS[run.device])} valid"
    if found["tokens_a_step"]:
        found["summary"] += f"; {found['tokens_a_step']:.2f} tokens a drafted step"
    found["long_tokens"], found["long_context"] = LONG_CONTEXT[run.device], None
    if long_job := with_long_prompt(url, job, found["long_tokens"]):
        levels += serving_speed.run(url, long_job, [1], 1, label).levels
        found["long_context"] = asdict(levels[-1])
    return found, not any(level.errors for level in levels)


def with_long_prompt(url, job, tokens):
    """The job with a prompt of about so many tokens, or None if the server's context is too short."""
    messages = replace(job, context_words=500).body("", 0)["messages"]
    sample = httpx.post(f"{root_of(url)}/tokenize", json={"prompt": messages[0]["content"]}).json()
    fits = 1.1 * tokens + job.max_tokens < sample["max_model_len"]
    return replace(job, context_words=500 * tokens // sample["count"]) if fits else None


def save_replies(run, url, draft):
    """For `equality`."""

    def reply(seed):
        body = {"prompt": [70 + seed] * 24, "max_tokens": 96, "seed": seed, "ignore_eos": True}
        response = httpx.post(f"{url}/v1/completions", json=body | {"return_token_ids": True}, timeout=300)
        return response.raise_for_status().json()["choices"][0]["token_ids"]

    with ThreadPoolExecutor(8) as pool:
        Path(run.work, f"replies-{draft}.json").write_text(json.dumps(list(pool.map(reply, range(8)))))


def speed_of(run, label, draft, *flags, model=None, replies=None):
    started = time.perf_counter()
    with serving(run, draft, *flags, model=model) as url:
        seconds = time.perf_counter() - started
        found, passed = sweep(run, url, label)
        if replies:
            save_replies(run, url, replies)
    summary = f"{found['summary']}; the start took {seconds:.0f} s"
    return found | {"start_seconds": seconds, "summary": summary}, passed


def speed_with_drafts(run):
    return speed_of(run, "thinkgate, with drafts", run.draft, replies="draft")


def speed_with_trees(run):
    """Always of one size, where `speed_with_drafts` leaves the size to the engine."""
    flags = "--speculative-config", json.dumps({"tree_nodes": 31})
    return speed_of(run, "thinkgate, trees of 31 nodes", run.draft, *flags, replies="trees")


def speed(run):
    return speed_of(run, "thinkgate, no drafter", "none", replies="none")


def speed_int4(run):
    return speed_of(run, "int4, no drafter", "none", "--quantization", "int4")


def speed_fp8(run):
    from benchmarks.gpu_report.fp8_copy import save_fp8_copy

    if not (model := save_fp8_copy(run.model, Path(run.work, "fp8"), run.device)):
        return {"summary": "left out, since the model is quantized already"}, True
    return speed_of(run, "FP8, no drafter", "none", model=model)


def speed_with_own_copy(run):
    if run.draft == "self":
        return {"summary": "left out, since that is the drafter above"}, True
    return speed_of(run, "thinkgate, --draft self", "self", replies="self")


def speed_of_peer(run):
    return sweep(run, run.peer, "the peer")


def idle(run):
    from benchmarks.device_idle import measure
    from thinkgate.engine.config import EngineConfig

    drafter = replace(drafter_of(run), num_speculative_tokens=3, adaptive=False)
    found = measure(EngineConfig(run.model, device=run.device, max_model_len=2048, speculative=drafter), 1)
    return found | {
        "summary": f"{found['step_ms']:.2f} ms a step with 3 drafts, {found['idle']:.1%} idle"
    }, True


def kernels(run):
    """What the starts so far have left in the tuner's cache."""
    from benchmarks.gpu_report.kernel_table import kernel_rows, read_rate

    if run.device == "cpu":
        return {"summary": "a CPU's kernels are not tuned"}, True
    rate = read_rate(run.device)
    rows = kernel_rows(Path(run.cache), rate)
    dropped = sum("dropped" in row["Others, us"] for row in rows)
    summary = f"{len(rows)} timed, {dropped} with a dropped candidate; the GPU reads {rate / 1e12:.2f} TB/s"
    return {"bytes_per_second": rate, "rows": rows, "summary": summary}, bool(rows)


def equality(run):
    """Of each drafter's tokens with those of none, up to each reply's first difference."""
    files = Path(run.work).glob("replies-*.json")
    replies = {path.stem.removeprefix("replies-"): json.loads(path.read_text()) for path in files}
    agreement, plain = {}, replies.pop("none", None)
    if not (plain and replies):
        return {"summary": "it needs the replies of `speed` and of a part with drafts"}, False
    for drafter, drafted in sorted(replies.items()):
        same = [sum(takewhile(bool, map(eq, *pair))) for pair in zip(plain, drafted, strict=True)]
        differences = sum(count < len(reply) for count, reply in zip(same, plain, strict=True))
        agreement[drafter] = round(sum(same) / (sum(same) + differences), 4)
    summary = ", ".join(f"{drafter} {share:.1%}" for drafter, share in agreement.items())
    passed = min(agreement.values()) >= LEAST_AGREEMENT[run.device]
    return {"agreement": agreement, "summary": summary}, passed


if __name__ == "__main__":
    name, settings, path = sys.argv[1:]
    found, passed = globals()[name](SimpleNamespace(**json.loads(settings)))
    Path(path).write_text(json.dumps(found))
    sys.exit(not passed)
