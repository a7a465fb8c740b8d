"""The tables by GPU in docs/gpu.md, made with no GPU: kernels are compiled, and memory is simulated."""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

from tests.support.compile_kernels import compiled
from tests.support.fake_cuda import GIB, FakeGpu, save_hollow
from tests.support.gpus import ARCHITECTURES, GPUS, QWEN3_06B, QWEN3_8B
from tests.support.published import save_hollow_gpt_oss
from thinkgate.engine.config import EngineConfig, SpeculativeConfig, StartupError
from thinkgate.engine.kv_cache.layout import blocks_for, pool_block_bytes

KERNELS = {"Attention": "_attend", "GEMMs and experts": "_gemm"}


def print_table(head, rows):
    print("", f"| {' | '.join(head)} |", "|---" * len(head) + "|", sep="\n")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def kernel_row(name, kernels):
    def usage(function, tokens):
        own = [k for k in kernels if (k["gpu"], k["name"], k["tokens"]) == (name, function, tokens)]
        return (
            f"{max(k['registers'] for k in own)}, {max(k['shared'] for k in own) // 1024}"
            if own
            else "the same"
        )

    gpu, spilled = (
        GPUS[name].gpu,
        sum(k["stack"] for k in kernels if k["gpu"] == name and k["name"] in KERNELS.values()),
    )
    cells = [f"{usage(function, 1)} / {usage(function, 2048)}" for function in KERNELS.values()]
    return [f"sm_{gpu.capability}", str(gpu.shared_bytes // 1024), *cells, str(spilled)]


def started(name, config):
    """The cache is sized before the graphs are captured, so that is left out."""
    with FakeGpu(name) as gpu, patch("thinkgate.engine.startup.assemble.capture_graphs"):
        core = gpu.start(config)
    core.requests.close()
    return core


def cache_tokens(name, config):
    try:
        return f"{started(name, config).scheduler.pool.capacity * config.block_size:,}"
    except StartupError:
        return "refused"


def sequences_row(name, config):
    """With the windows freed, each sequence counts for the most blocks that it ever holds."""
    core = started(name, config)
    blocks, limits, traits = core.scheduler.pool.capacity, core.buffers.limits, core.target.model.traits
    memory = blocks * pool_block_bytes(limits, [traits])
    unfreed = memory / (limits.max_model_len * traits.kv_bytes_per_token)
    freed = blocks / blocks_for(limits, limits.max_model_len)
    return [name, f"{memory / GIB:.1f}", f"{unfreed:.1f}", f"{freed:.1f}", f"{freed / unfreed:.2f}"]


def print_kernels():
    kernels = compiled(ARCHITECTURES)
    print_table(
        ["", "Shared KiB", *KERNELS, "Spilled bytes"], (kernel_row(name, kernels) for name in ARCHITECTURES)
    )


def print_caches(names):
    with tempfile.TemporaryDirectory() as work:
        target, draft = (
            save_hollow(Path(work, "target"), **QWEN3_8B),
            save_hollow(Path(work, "draft"), **QWEN3_06B),
        )
        small = SpeculativeConfig("draft_model", draft)
        variants = {
            "`--draft Qwen/Qwen3-0.6B`": {"speculative": small},
            "That, with `--kv-cache-dtype fp8`": {"speculative": small, "kv_cache_dtype": "fp8"},
            "That, with `--quantization int8`": {"speculative": small, "quantization": "int8"},
            "No drafter": {},
        }
        configs = [EngineConfig(target, max_model_len=8192, **settings) for settings in variants.values()]
        rows = (
            [name, f"{GPUS[name].gib:.1f}", *(cache_tokens(name, each) for each in configs)] for name in names
        )
        print_table(["GPU", "GiB", *variants], rows)


def print_windows(names):
    with tempfile.TemporaryDirectory() as work:
        model = save_hollow_gpt_oss(Path(work), num_hidden_layers=24, num_local_experts=32)
        config = EngineConfig(model, max_model_len=32768)
        head = ["GPU", "GiB of cache", "Sequences, if nothing were freed", "Sequences", "Ratio"]
        print_table(head, (sequences_row(name, config) for name in names))


def main():
    tables = {"kernels": lambda _: print_kernels(), "cache": print_caches, "windows": print_windows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="all if left out")
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=list(GPUS), help="for cache and windows")
    arguments = parser.parse_args()
    for table in [arguments.table] if arguments.table else tables:
        tables[table](arguments.gpus)


if __name__ == "__main__":
    main()
