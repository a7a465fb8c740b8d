"""The tables by GPU in docs/gpu.md, made with no GPU: kernels are compiled, and memory is simulated."""

import argparse
import tempfile
from pathlib import Path

from tests.support.compile_kernels import compiled
from tests.support.fake_cuda import FakeGpu, save_hollow
from tests.support.gpus import ARCHITECTURES, GPUS, QWEN3_06B, QWEN3_8B
from thinkgate.engine.config import EngineConfig, SpeculativeConfig, StartupError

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


def cache_tokens(name, config):
    with FakeGpu(name) as gpu:
        try:
            core = gpu.start(config)
        except StartupError:
            return "refused"
    core.requests.close()
    return f"{core.scheduler.pool.capacity * config.block_size:,}"


def print_kernels():
    kernels = compiled(ARCHITECTURES)
    print_table(
        ["", "Shared KiB", *KERNELS, "Spilled bytes"], (kernel_row(name, kernels) for name in ARCHITECTURES)
    )


def print_caches():
    with tempfile.TemporaryDirectory() as work:
        target, draft = (
            save_hollow(Path(work, "target"), **QWEN3_8B),
            save_hollow(Path(work, "draft"), **QWEN3_06B),
        )
        small = SpeculativeConfig("draft_model", draft)
        variants = {
            "`--draft Qwen/Qwen3-0.6B`": {"speculative": small},
            "That, with `--quantization int8`": {"speculative": small, "quantization": "int8"},
            "No drafter": {},
        }
        configs = [EngineConfig(target, max_model_len=8192, **settings) for settings in variants.values()]
        rows = (
            [name, f"{gib:.1f}", *(cache_tokens(name, each) for each in configs)]
            for name, (_, gib) in GPUS.items()
        )
        print_table(["GPU", "GiB", *variants], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=("kernels", "cache"), help="both if left out")
    table = parser.parse_args().table
    if table != "cache":
        print_kernels()
    if table != "kernels":
        print_caches()


if __name__ == "__main__":
    main()
