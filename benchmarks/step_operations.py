"""Counts one step's device operations with each kind of drafter, at Qwen3-8B's shapes, on a simulated H100.

    python -m benchmarks.step_operations [--sequences 1]

The steps are those of a thought, with no mask. An operation is a kernel of ours, a copy or one of torch's operators.
Weights are holes, so nothing is accepted: divide by the tokens a step that you expect.
"""

import argparse
import tempfile
from pathlib import Path

from tests.support.fake_cuda import FakeGpu, save_hollow, save_hollow_block_drafter
from tests.support.gpus import QWEN3_06B, QWEN3_8B
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams

COUNTS = ("operations", "launches", "graphs")


def count(target, speculative, sequences):
    limits = {"max_model_len": 1024, "max_num_seqs": sequences, "max_num_batched_tokens": 8}
    with FakeGpu("H100") as gpu:
        return count_step(gpu, gpu.start(EngineConfig(target, speculative=speculative, **limits)), sequences)


def count_step(gpu, core, sequences, prompt_tokens=1):
    """The COUNTS of a step in which every sequence decodes. It closes the engine."""
    sampling, steps = SamplingParams(temperature=0.6, top_k=20), []
    for number in range(sequences):
        core.requests.add(EngineCoreRequest(str(number), [70 + number] * prompt_tokens, 900, sampling))
    for _ in range(sequences + 4):
        gpu.counts.clear()
        core.step(lambda outputs, stats: None)
        steps.append([gpu.counts[name] for name in COUNTS])
    core.requests.close()
    return min(steps[-3:])  # Some steps also upload a new block's id.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sequences", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        target, draft = (
            save_hollow(Path(work, "target"), **QWEN3_8B),
            save_hollow(Path(work, "draft"), **QWEN3_06B),
        )
        drafters = {"Qwen3-0.6B, 5 drafts": SpeculativeConfig("draft_model", draft, None, 5, adaptive=False)}
        for name, kind in {"DFlash": "dflash", "DFlash 2": "dflash2", "DSpark": "dspark"}.items():
            folder = save_hollow_block_drafter(Path(work, kind), kind, QWEN3_8B)
            drafters[f"{name}, 7 drafts"] = SpeculativeConfig("dflash", folder, None, 7, adaptive=False)
        print(
            "| Drafter | Device operations | Launches by the host | Graphs among those |\n|---|---|---|---|"
        )
        for name, speculative in drafters.items():
            cells = (f"{each:,}" for each in count(target, speculative, arguments.sequences))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
