"""Tokens a second on a CPU, beside transformers.generate: one stream and eight, greedy, in float32.

python -m benchmarks.cpu_generate [--model MODEL]
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

from engine.build import build_core
from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.messages import Request, Sampling

TOKENS = 64
PROMPT = "Write a long story about a lighthouse keeper, number {}, who finds a map in a bottle."


def best_rate(run, streams):
    def seconds():
        started = time.perf_counter()
        run(streams)
        return time.perf_counter() - started

    return streams * TOKENS / min(seconds() for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    checkpoint = Checkpoint.find(parser.parse_args().model)
    prompts = [checkpoint.tokenizer.encode(PROMPT.format(number)) for number in range(8)]
    reference = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    core = build_core(
        EngineConfig(checkpoint.name, device="cpu", max_model_len=512, enable_prefix_caching=False)
    )

    def theirs(streams):
        batch = torch.tensor(prompts[:streams])
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        reference.generate(batch, attention_mask=torch.ones_like(batch), do_sample=False, **lengths)

    def ours(streams):
        for number, prompt in enumerate(prompts[:streams]):
            core.requests.add(Request(str(number), prompt, TOKENS, Sampling(temperature=0), ignore_eos=True))
        while core.step(lambda outputs, stats: None):
            pass

    print(f"tokens/s on {torch.get_num_threads()} threads")
    for streams in (1, 8):
        print(
            f"{streams} streams: transformers {best_rate(theirs, streams):.1f}, thinkgate {best_rate(ours, streams):.1f}"
        )
    core.requests.close()


if __name__ == "__main__":
    main()
