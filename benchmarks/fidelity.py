"""How closely each way of running a model follows transformers in float32.

The model writes some replies. At each of their positions, a variant's logits are compared with transformers':
by the largest difference, by KL divergence, and by whether both sample the same token under shared noise, at
temperature 0.6, top_k 20 and top_p 0.95. For a draft, that agreement is its acceptance rate.
"""

import argparse
import gc

import torch
from transformers import AutoModelForCausalLM

from tests.support.decoders import MAX_NUM_SEQS, make_batch
from tests.support.scripted import generate
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.reference.sampling import SamplingMetadata
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.models.loader import load_model
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. How long does it need for 300 km?",
    "Pens cost 3 dollars and pads 5. I bought 9 things for 35 dollars. How many pens?",
    "Write a short letter that declines a job offer.",
    "Summarize the French Revolution.",
]
FILTERS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
CPU, CONTEXT, BLOCK_SIZE, SEEDS = torch.device("cpu"), 1024, 16, 8


def write_replies(checkpoint, length):
    """A list of (prompt, reply)."""
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = checkpoint.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    core = build_core(EngineConfig(checkpoint.name, device="cpu", max_model_len=CONTEXT))
    replies = generate(
        core,
        [EngineCoreRequest(str(n), p, length, SamplingParams(n, **FILTERS)) for n, p in enumerate(prompts)],
    )
    core.requests.close()
    return [(prompt, reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]


def reference_logits(checkpoint, texts):
    hf_model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    return torch.cat(
        [hf_model(torch.tensor([p + r[:-1]]), logits_to_keep=len(r)).logits[0] for p, r in texts]
    )


def load(checkpoint, dtype=torch.float32, quantization=None):
    model = load_model(checkpoint, LoadOptions(CPU, dtype, CONTEXT, quantization=quantization))
    model.allocate_cache(1 + MAX_NUM_SEQS * CONTEXT // BLOCK_SIZE, BLOCK_SIZE)
    return model


def run(model, start, tokens):
    return model.forward(make_batch([(0, start, tokens)], 0, CPU, BLOCK_SIZE, CONTEXT // BLOCK_SIZE))


def own_logits(model, texts):
    return torch.cat([model.logits(run(model, 0, p + r[:-1])[len(p) - 1 :]) for p, r in texts]).float()


def self_draft_logits(model, texts, window=4):
    """The copy runs a window at a time on the target's KV. Backwards, so that it never reads its own leavings."""
    draft, logits = model.quantized("int4"), []
    for prompt, reply in texts:
        run(model, 0, tokens := prompt + reply[:-1])
        starts = reversed(range(len(prompt) - 1, len(tokens), window))
        logits += [draft.logits(run(draft, start, tokens[start : start + window])) for start in starts][::-1]
    return torch.cat(logits)


def sample_tokens(logits, seed):
    def column(value):
        return torch.full(
            [len(logits)], value, dtype=torch.float32 if isinstance(value, float) else torch.int32
        )

    integers = column(seed), column(0), torch.arange(len(logits)).int(), column(FILTERS["top_k"]), column(-1)
    floats = column(FILTERS["temperature"]), column(FILTERS["top_p"]), column(0.0)
    return kernels_for(CPU).sample(logits, SamplingMetadata(*integers, *floats, column(0)[None]))


def compare(name, logits, expected):
    divergence = (expected.softmax(-1) * (expected.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean()
    agreement = (
        torch.stack([sample_tokens(logits, seed) == sample_tokens(expected, seed) for seed in range(SEEDS)])
        .float()
        .mean()
    )
    print(f"{name:26}{(logits - expected).abs().max():12.2g}{divergence:12.2g}{agreement:12.3f}", flush=True)
    gc.collect()


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--draft", help="a draft model to compare too, in each format")
    parser.add_argument("--tokens", type=int, default=160)
    arguments = parser.parse_args()
    checkpoint = Checkpoint.find(arguments.model)
    texts = write_replies(checkpoint, arguments.tokens)
    gc.collect()
    expected = reference_logits(checkpoint, texts)
    print(
        f"{len(expected)} positions, {SEEDS} seeds\n{'':26}{'largest':>12}{'KL, nats':>12}{'agreement':>12}"
    )
    compare("the default", own_logits(load(checkpoint), texts), expected)
    compare("--dtype bfloat16", own_logits(load(checkpoint, torch.bfloat16), texts), expected)
    for scheme in ("int8", "int4"):
        compare(
            f"--quantization {scheme}", own_logits(load(checkpoint, quantization=scheme), texts), expected
        )
    compare("--draft self", self_draft_logits(load(checkpoint), texts), expected)
    for scheme in (None, "int8", "int4") if arguments.draft else ():
        draft = load(Checkpoint.find(arguments.draft), quantization=scheme)
        compare(f"the draft, {scheme or 'as stored'}", own_logits(draft, texts), expected)


if __name__ == "__main__":
    main()
