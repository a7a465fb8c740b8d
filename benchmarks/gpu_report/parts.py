"""The report's parts. Each returns what it found, with a one-line summary, and whether it passed."""

import gc
import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import takewhile
from operator import eq
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

ROOT = Path(__file__).parents[2]
GPU_TESTS = [
    "tests/engine/kernels",
    "tests/engine/cuda_simulation/test_self_check.py",
    "tests/engine/startup/test_load.py",
]
GPU_TESTS += ["--ignore=tests/engine/kernels/cpu", "--ignore=tests/engine/kernels/gpu/test_compilation.py"]
# In 16 bits, rounding flips a near-tie now and then. A fault flips most tokens.
LEAST_AGREEMENT = {"cuda": 0.9, "cpu": 1.0}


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
    peer = f"vllm serve {run.model} --max-model-len 4096 --reasoning-parser qwen3"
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
    from thinkgate.engine.spec_decode.recognition import resolve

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


def small_config(run, method):
    """With little memory, since other parts run beside this."""
    from thinkgate.engine.config import EngineConfig, SpeculativeConfig

    draft = None if method in ("ngram", "self") else run.draft
    speculative = method and SpeculativeConfig(method, draft, num_speculative_tokens=3, adaptive=False)
    limits = {
        "max_model_len": 512,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 320,
        "kv_cache_memory_bytes": 1 << 30,
    }
    return EngineConfig(run.model, device=run.device, speculative=speculative, **limits)


def self_check(run):
    """Twice, as the first start also compiles. A CPU takes the platform on which the tests rehearse."""
    from tests.support.lazy_platform import LazyPlatform
    from thinkgate.engine.startup import assemble as assembly
    from thinkgate.engine.startup.load import build_core

    def timed(check):
        def run_timed(*arguments):
            started = time.perf_counter()
            check(*arguments)
            seconds[-1] += time.perf_counter() - started

        return run_timed

    seconds, platform = [], None if run.device == "cuda" else LazyPlatform()
    with ExitStack() as patches:
        for name in ("check_kernels", "check_graphs"):
            patches.enter_context(patch.object(assembly, name, timed(getattr(assembly, name))))
        if platform:
            patches.enter_context(
                patch("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: platform.kernels)
            )
        for _ in range(2):
            seconds.append(0.0)
            build_core(small_config(run, None), platform).requests.close()
            gc.collect()
    return {
        "check_seconds": seconds,
        "summary": f"{seconds[1]:.1f} s, and {seconds[0]:.1f} s with compiling",
    }, True


def equality(run):
    """Of each drafter's tokens with those of none, up to each reply's first difference."""
    from tests.support.scripted import generate
    from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
    from thinkgate.engine.startup.load import build_core

    requests = [
        EngineCoreRequest(str(n), [70 + n] * 24, 96, SamplingParams(seed=n), ignore_eos=True)
        for n in range(8)
    ]
    replies = {}
    for method in dict.fromkeys((None, "ngram", drafter_of(run).method, "self")):
        core = build_core(small_config(run, method))
        replies[method] = [reply.ids for reply in generate(core, requests)]
        core.requests.close()
        del core
        gc.collect()
    agreement, plain = {}, replies.pop(None)
    for method, drafted in replies.items():
        same = [sum(takewhile(bool, map(eq, *pair))) for pair in zip(plain, drafted, strict=True)]
        differences = sum(count < len(reply) for count, reply in zip(same, plain, strict=True))
        agreement[method] = round(sum(same) / (sum(same) + differences), 4)
    summary = ", ".join(f"{method} {share:.1%}" for method, share in agreement.items())
    return {"agreement": agreement, "summary": summary}, min(agreement.values()) >= LEAST_AGREEMENT[
        run.device
    ]


def serving(run, *flags):
    from benchmarks import model_server

    return model_server.serving(run.model, "--device", run.device, "--max-model-len", "4096", *flags)


def stress(run):
    """From a cold start: Triton's cache is empty."""
    os.environ["TRITON_CACHE_DIR"], started = f"{run.work}/cold", time.perf_counter()
    with serving(run, "--draft", run.draft) as url:
        seconds, requests = time.perf_counter() - started, "50" if run.device == "cuda" else "8"
        command = [ROOT / "docker/stress.sh", url, "--requests", requests, "--parallel", "16"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    summary = f"{done.stdout.splitlines()[-1]}; a cold start took {seconds:.0f} s"
    return {"cold_start_seconds": seconds, "summary": summary}, done.returncode == 0


def tokens_a_step(url):
    """Since the server started, from the counters that vLLM and thinkgate both have. None if it has none."""
    import httpx

    metrics = httpx.get(f"{url.rstrip('/').removesuffix('/v1')}/metrics").text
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
    clients, limit = ([1, 8, 32, 64], 800) if run.device == "cuda" else ([1, 8], 260)
    levels = serving_speed.run(url, replace(job, schema=schema, max_tokens=limit), clients, 1, label).levels
    valid = sum(round(level.valid_share * level.requests) for level in levels)
    found = {
        "label": label,
        "levels": list(map(asdict, levels)),
        "summary": f"{valid} of {sum(clients)} valid",
    }
    if tokens := tokens_a_step(url):
        found |= {
            "tokens_a_step": tokens,
            "summary": f"{found['summary']}; {tokens:.2f} tokens a drafted step",
        }
    return found, not any(level.errors for level in levels)


def speed(run, label="thinkgate, no drafter", draft="none"):
    started = time.perf_counter()
    with serving(run, "--draft", draft) as url:
        seconds = time.perf_counter() - started
        found, passed = sweep(run, url, label)
    return found | {
        "start_seconds": seconds,
        "summary": f"{found['summary']}; a start took {seconds:.0f} s",
    }, passed


def speed_with_drafts(run):
    return speed(run, "thinkgate, with drafts", run.draft)


def speed_of_peer(run):
    return sweep(run, run.peer, "the peer")


def idle(run):
    from benchmarks.device_idle import measure

    found = measure(replace(small_config(run, drafter_of(run).method), max_num_seqs=1), 1)
    return found | {
        "summary": f"{found['step_ms']:.2f} ms a step with 3 drafts, {found['idle']:.1%} idle"
    }, True


if __name__ == "__main__":
    name, settings, path = sys.argv[1:]
    found, passed = globals()[name](SimpleNamespace(**json.loads(settings)))
    Path(path).write_text(json.dumps(found))
    sys.exit(not passed)
