"""Tokens a second on a CPU: the engine with one stream and with eight, against `transformers.generate` with one.

Greedy, float32, no drafter, prefill included. The two take turns, and the best of the rounds is kept.
"""

import argparse
import asyncio
import time
import uuid

import torch
from transformers import AutoModelForCausalLM

from engine.async_engine import AsyncEngine
from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.messages import Request, Sampling

TOPICS = ["tides", "bread", "chess", "volcanoes", "sleep", "bicycles", "vaccines", "maps"]


async def measure(model, length, rounds):
    checkpoint = Checkpoint.find(model)
    prompts = [
        checkpoint.tokenizer.encode(f"A long essay on {topic}, for a curious child.\n") for topic in TOPICS
    ]
    reference = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    weights = torch.ones(reference.num_parameters())
    engine = AsyncEngine(EngineConfig(model, device="cpu", max_model_len=2048, enable_prefix_caching=False))

    async def theirs():
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        output = reference.generate(torch.tensor(prompts[:1]), do_sample=False, **lengths)
        return output.shape[1] - len(prompts[0])

    async def stream(prompt):
        request = Request(uuid.uuid4().hex, prompt, length, Sampling(temperature=0), ignore_eos=True)
        return sum([len(output.tokens) async for output in engine.submit(request)])

    async def ours(streams):
        return sum(await asyncio.gather(*map(stream, prompts[:streams])))

    async def only_read():
        """No step of one stream can be faster than reading its weights."""
        for _ in range(length):
            weights.sum()
        return length

    runs = {"transformers, 1 stream": theirs, "1 stream": lambda: ours(1), "8 streams": lambda: ours(8)}
    runs["the memory's limit"] = only_read
    rates = dict.fromkeys(runs, 0.0)
    await engine.start()
    try:
        for _ in range(rounds):
            for name, run in runs.items():
                start = time.perf_counter()
                tokens = await run()
                rates[name] = max(rates[name], tokens / (time.perf_counter() - start))
    finally:
        await engine.stop()
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rates = asyncio.run(measure(arguments.model, arguments.tokens, arguments.rounds))
    for name, rate in rates.items():
        print(f"{name:24}{rate:7.1f} tokens/s{rate / rates['transformers, 1 stream']:7.2f} x")


if __name__ == "__main__":
    main()
