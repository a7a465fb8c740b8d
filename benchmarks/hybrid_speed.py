"""What a Qwen3.5 gains from a batch and from the prefix cache, through the server.

    python -m benchmarks.hybrid_speed [--layers 24] [flags for the server, such as --model-impl transformers]

The model is random, with the layers and the chat template of Qwen3.5-0.8B and a small vocabulary.
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

import httpx
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.model_server import serving
from tests.support.calls import template
from tests.support.checkpoints import save_tokenizer
from tests.support.gpus import QWEN3_5_08B
from tests.support.tokenizer import build_vocabulary
from thinkgate.server.bench.load import Target, sweep
from thinkgate.server.bench.workload import Workload


def save_random(folder, layers):
    shape = QWEN3_5_08B | {"num_hidden_layers": layers, "vocab_size": len(build_vocabulary())}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model("qwen3_5_text", **shape), dtype=torch.bfloat16
        )
    # Drawing every weight would take longer than the measurement.
    values = (0.02 * torch.randn(1 << 24, generator=torch.Generator().manual_seed(0))).bfloat16()
    for number, parameter in enumerate(model.to_empty(device="cpu").parameters()):
        parameter.data.copy_(values[number : number + parameter.numel()].view_as(parameter))
    model.save_pretrained(folder)
    save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(template("qwen3_5_think"))
    return folder


def compare_clients(url, tokens):
    workload = Workload(("Go on.",), None, 2, tokens, 1.0, {"ignore_eos": True})
    levels = asyncio.run(sweep(Target(url, None, None, 3600), workload, [1, 8], 1, None)).levels
    for level in levels:
        if level.errors:
            raise SystemExit(f"{level.errors} requests failed, the first with {level.first_error}")
    one, eight = (level.tokens_per_s for level in levels)
    print(f"{one:.1f} tokens/s for 1 client, {eight:.1f} for 8 ({eight / one:.1f} times)")


def converse(url):
    """The template drops the thought from an earlier turn, so the next one branches at the assistant's header."""
    rng, model = random.Random(0), httpx.get(f"{url}/v1/models").json()["data"][0]["id"]

    def message(role, length):
        return {"role": role, "content": "".join(rng.choices("abcdefg ", k=length))}

    def ask(name, *messages):
        started = time.perf_counter()
        body = {"model": model, "messages": messages, "max_tokens": 1}
        usage = (
            httpx.post(f"{url}/v1/chat/completions", json=body, timeout=3600)
            .raise_for_status()
            .json()["usage"]
        )
        total, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        print(
            f"{name}: {cached} of {total} tokens cached, the first token in {time.perf_counter() - started:.2f} s"
        )
        return total, cached

    system, question = message("system", 300), message("user", 300)
    first, _ = ask("First turn", system, question)
    _, cached = ask("Second turn", system, question, message("assistant", 40), message("user", 20))
    ask("Another conversation", system, message("user", 20))
    print(f"The second turn found {cached / first:.0%} of the first")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=QWEN3_5_08B["num_hidden_layers"])
    parser.add_argument("--tokens", type=int, default=256, help="of each reply")
    arguments, flags = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory() as work,
        serving(save_random(Path(work), arguments.layers), "--max-model-len", "4096", *flags) as url,
    ):
        compare_clients(url, arguments.tokens)
        converse(url)


if __name__ == "__main__":
    main()
