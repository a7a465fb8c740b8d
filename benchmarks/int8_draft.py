"""What storing a draft in int8 costs in acceptance, and what it saves in time on this device.

The target writes some replies. At each of their positions a draft is accepted if it draws the target's token
under the same noise, at temperature 0.6, top_k 20 and top_p 0.95.
"""

import argparse
import time

import torch
from engine.kernels.sampling import SampleRows, sample

from engine.build import build_core, choose_device
from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.messages import Request, Sampling
from engine.models.interface import LoadOptions
from engine.models.loading import load_model
from tests.support.decoders import SEATS, make_batch
from tests.support.scripted import generate

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Give me a JSON object that describes a fantasy hero.",
    "A train covers 180 km in 2.5 hours. What is its speed? Think step by step.",
    "Write a short letter that declines a job offer.",
    "Compare cats and dogs as pets.",
    "How do I bake bread?",
    "Summarize the French Revolution.",
]
FILTERS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
CONTEXT, BLOCK_SIZE, SEEDS = 256, 16, 4


def write_replies(name, length):
    """A list of (prompt, reply)."""
    tokenizer = Checkpoint.find(name).tokenizer
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    core = build_core(EngineConfig(name, max_model_len=CONTEXT, kv_cache_memory_bytes=1 << 29))
    replies = generate(
        core, [Request(str(n), p, length, Sampling(n, **FILTERS)) for n, p in enumerate(prompts)]
    )
    core.requests.close()
    return [(prompt, reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]


def draw(logits, seed):
    def column(value):
        return torch.full([len(logits)], value, device=logits.device).to(
            torch.float32 if isinstance(value, float) else torch.int32
        )

    positions = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
    floats = column(FILTERS["temperature"]), column(FILTERS["top_p"]), column(0.0)
    integers = column(seed), column(0), positions, column(FILTERS["top_k"]), column(-1)
    return sample(logits, SampleRows(*integers, *floats, column(0)[None]))


@torch.inference_mode()
def measure(name, quantization, texts):
    """Its samples at every position of the replies, and the milliseconds of one token's eager forward."""
    device = choose_device("auto")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = load_model(Checkpoint.find(name), LoadOptions(device, dtype, CONTEXT, quantization=quantization))
    model.allocate_cache(1 + SEATS * CONTEXT // BLOCK_SIZE, BLOCK_SIZE)

    def logits(tokens, first):
        batch = make_batch([(0, 0, tokens)], 0, device, BLOCK_SIZE, CONTEXT // BLOCK_SIZE)
        return model.logits(model.forward(batch)[first:])

    every = torch.cat([logits(prompt + reply[:-1], len(prompt) - 1) for prompt, reply in texts])
    times = []
    for _ in range(10):
        start = time.thread_time()
        logits([1], 0).sum().item()
        times.append(time.thread_time() - start)
    return torch.stack([draw(every, seed) for seed in range(SEEDS)]), min(times) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96)
    arguments = parser.parse_args()
    texts = write_replies(arguments.model, arguments.tokens)
    wanted, _ = measure(arguments.model, None, texts)
    print(f"{wanted.shape[1]} positions, {SEEDS} seeds")
    for quantization in (None, "int8"):
        drawn, milliseconds = measure(arguments.draft, quantization, texts)
        accepted = (drawn == wanted).float().mean().item()
        print(
            f"{quantization or 'unquantized':12} accepted {accepted:.3f}   one token in {milliseconds:.1f} ms"
        )


if __name__ == "__main__":
    main()
