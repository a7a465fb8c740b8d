"""What a tiny DeepSeek-V4, in the published FP4 and FP8 layout, gains from a batch. One core, by CPU time.

Prompts differ in length. Its MTP head is random, so nearly every draft is rejected, which is the worst case.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch

from tests.support.published import V4_TINY, save_v4
from tests.support.scripted import generate
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core

DRAFTERS = {"no drafter": None, "MTP": SpeculativeConfig("mtp", num_speculative_tokens=1, adaptive=False)}


def tokens_per_second(core, clients, tokens):
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=rng.randint(50, 250)) for _ in range(8)]
    requests = [
        EngineCoreRequest(str(seed), prompt, tokens, SamplingParams(seed=seed), ignore_eos=True)
        for seed, prompt in enumerate(prompts)
    ]
    start = time.process_time()
    for first in range(0, len(requests), clients):
        generate(core, requests[first : first + clients])
    return len(requests) * tokens / (time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128, help="of each of the 8 replies")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        model = save_v4(Path(work), V4_TINY)
        for name, speculative in DRAFTERS.items():
            core = build_core(EngineConfig(model, device="cpu", max_model_len=4096, speculative=speculative))
            one, eight = (tokens_per_second(core, clients, arguments.tokens) for clients in (1, 8))
            core.requests.close()
            print(f"{name}: {one:.0f} tokens/s for 1 client, {eight:.0f} for 8 ({eight / one:.1f} times)")


if __name__ == "__main__":
    main()
