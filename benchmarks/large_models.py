"""The table of large models in docs/gpu.md: start-up and steps at their published shapes, on a simulated H100."""

import argparse
import tempfile
from pathlib import Path

from tests.support.fake_backend import FakeBackendGpu
from tests.support.published import V4_FLASH, save_holes, save_hollow_gpt_oss, v4_tensors
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams

GIB = 1 << 30


def gpt_oss_120b(folder, layers):
    depth = {"num_hidden_layers": layers} if layers else {}
    return EngineConfig(save_hollow_gpt_oss(folder, **depth))


def v4_flash(folder, layers):
    config = V4_FLASH | ({"num_hidden_layers": layers} if layers else {})
    return EngineConfig(
        save_holes(folder, config, v4_tensors(config)),
        tensor_parallel_size=8,
        block_size=256,
        speculative=SpeculativeConfig("mtp", num_speculative_tokens=1, adaptive=False),
    )


MODELS = {"gpt-oss-120b": gpt_oss_120b, "DeepSeek-V4-Flash": v4_flash}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int, help="fewer than it has, for a quick run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, FakeBackendGpu("H100") as gpu:
        core = gpu.start(MODELS[arguments.model](Path(work), arguments.layers))
        print(core.info.summary, flush=True)
        for number, length in enumerate([20, 30, 700]):
            core.requests.add(EngineCoreRequest(str(number), [70] * length, 900, SamplingParams()))
        for _ in range(3):
            core.requests.drain_inbox()
            core.step(lambda outputs, stats: None)
        core.requests.close()
        weights, peak = gpu.weight_bytes / GIB, gpu.memory.peak / GIB
        print(f"Weights: {weights:.1f} GiB. Peak, with the paged KV cache: {peak:.1f} GiB")


if __name__ == "__main__":
    main()
