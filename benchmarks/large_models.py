"""The table of large models in docs/gpu.md: start-up and steps at their published shapes, on a simulated H100."""

import argparse
import itertools
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.step_operations import count_step
from tests.support.fake_backend import FakeBackendGpu
from tests.support.published import R1, V4_FLASH, V32, save_holes, save_hollow_gpt_oss, v3_tensors, v4_tensors
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.layers import moe

GIB = 1 << 30


def gpt_oss_120b(folder, layers):
    depth = {"num_hidden_layers": layers} if layers else {}
    return EngineConfig(save_hollow_gpt_oss(folder, **depth))


def deepseek(config, tensors, folder, layers):
    config = config | ({"num_hidden_layers": layers} if layers else {})
    return EngineConfig(
        save_holes(folder, config, tensors(config)),
        tensor_parallel_size=8,
        speculative=SpeculativeConfig("mtp", num_speculative_tokens=1, adaptive=False),
    )


MODELS = {
    "gpt-oss-120b": gpt_oss_120b,
    "DeepSeek-V4-Flash": partial(deepseek, V4_FLASH, v4_tensors),
    "DeepSeek-R1": partial(deepseek, R1, v3_tensors),
    "DeepSeek-V3.2": partial(deepseek, V32, v3_tensors),
}


def first_expert_repeated(weights, module, hidden_size, config, read=moe._read_experts):
    """Holes are all alike, and simulating each one's load would take ten minutes."""
    return itertools.repeat(next(read(weights, module, hidden_size, config)), config.num_experts)


@patch.object(moe, "_read_experts", first_expert_repeated)
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int, help="fewer than it has, for a quick run")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, FakeBackendGpu("H100") as gpu:
        config = MODELS[arguments.model](Path(work), arguments.layers)
        core = gpu.start(replace(config, kv_cache_dtype=arguments.kv_cache_dtype))
        print(core.info.summary, flush=True)
        operations, launches, graphs = count_step(gpu, core, arguments.sequences, prompt_tokens=200)
        print(
            f"A step: {operations:,} device operations, {launches:,} launches by the host, {graphs} of them graphs"
        )
        weights, peak = gpu.weight_bytes / GIB, gpu.memory.peak / GIB
        print(f"Weights: {weights:.1f} GiB. Peak, with the paged KV cache: {peak:.1f} GiB")


if __name__ == "__main__":
    main()
