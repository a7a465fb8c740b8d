"""Tokens a second on a CPU: the engine with one stream and with eight, against `transformers.generate` with one.

Greedy, float32, no drafter, prefill included. The two take turns, and the best of the rounds is kept.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

from engine.build import build_core
from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.messages import Request, Sampling
from tests.support.scripted import generate

TOPICS = ["tides", "bread", "chess", "volcanoes", "sleep", "bicycles", "vaccines", "maps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="one thread, timed by its CPU time")
    arguments = parser.parse_args()
    clock, length = time.process_time if arguments.cpu_time else time.perf_counter, arguments.tokens
    if arguments.cpu_time:
        torch.set_num_threads(1)

    checkpoint = Checkpoint.find(arguments.model)
    prompts = [
        checkpoint.tokenizer.encode(f"A long essay on {topic}, for a curious child.\n") for topic in TOPICS
    ]
    reference = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    core = build_core(
        EngineConfig(arguments.model, device="cpu", max_model_len=2048, enable_prefix_caching=False)
    )

    def theirs():
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        output = reference.generate(torch.tensor(prompts[:1]), do_sample=False, **lengths)
        return output.shape[1] - len(prompts[0])

    def ours(streams):
        requests = [
            Request(str(number), prompt, length, Sampling(temperature=0), ignore_eos=True)
            for number, prompt in enumerate(prompts[:streams])
        ]
        return sum(len(reply.ids) for reply in generate(core, requests))

    weights = torch.ones(reference.num_parameters())

    def only_read():
        """No step of one stream can be faster than reading its weights."""
        for _ in range(length):
            weights.sum()
        return length

    runs = {"transformers, 1 stream": theirs, "1 stream": lambda: ours(1), "8 streams": lambda: ours(8)}
    runs["the memory's limit"] = only_read
    rates = dict.fromkeys(runs, 0.0)
    for _ in range(arguments.rounds):
        for name, run in runs.items():
            start = clock()
            tokens = run()
            rates[name] = max(rates[name], tokens / (clock() - start))
    core.requests.close()
    for name, rate in rates.items():
        print(f"{name:24}{rate:7.1f} tokens/s{rate / rates['transformers, 1 stream']:7.2f} x")


if __name__ == "__main__":
    main()
