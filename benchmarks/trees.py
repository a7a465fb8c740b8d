"""Tokens a step for a chain of drafts and for trees, while a model thinks.

    python -m benchmarks.trees HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct --replay
    python -m benchmarks.trees MODEL --draft drafters/dflash --rounds 7

Every setting must write the same replies. With --replay, which is for a draft model, the target writes them once and
then only recites them. That commits the same tokens in each step, and spares a CPU from verifying every node.
"""

import argparse
from dataclasses import replace
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

from tests.support.scripted import generate
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.spec_decode.methods import AUTO
from thinkgate.engine.startup.assemble import assemble
from thinkgate.engine.startup.load import build_core

QUESTIONS = (
    "Why does ice float on water?",
    "A bakery sells rolls at 40 cents each, or 12 for 4 dollars. What is the least that 30 rolls can cost?",
    "Invent a villain for a detective story.",
    "Should a school replace its books with tablets?",
    "How do I remove repeated lines from a file in Python?",
    "Plan a weekend in Prague.",
    "Two trains start 210 km apart and drive towards each other at 60 and 80 km/h. When do they meet?",
    "What led to the fall of the Roman Republic?",
)


class Reciter:
    """A target that writes each request's known reply, whatever it is fed."""

    def __init__(self, traits, texts):
        self.traits, self._texts, self.running = traits, texts, {}

    def forward(self, batch):
        tokens, bounds = torch.zeros(len(batch.tokens), 1), batch.query_start_loc.tolist()
        for row, start, end in zip(batch.req_indices.tolist(), bounds, bounds[1:], strict=False):
            if row in self.running and start < end:
                text = self._texts[self.running[row].request.id]
                tokens[start:end, 0] = text[(batch.true_positions[start:end] + 1).clamp(max=len(text) - 1)]
        return tokens

    def logits(self, hidden):
        return torch.zeros(len(hidden), self.traits.vocab_size).scatter_(1, hidden.long(), 100)

    def allocate_cache(self, *_):
        pass

    move_kv = release = allocate_cache


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--nodes", type=int, nargs="+", default=[7, 15, 31, 63])
    parser.add_argument("--max-tokens", type=int, default=150)
    parser.add_argument("--replay", action="store_true")
    args = parser.parse_args()
    method = ("self", None) if args.draft == "self" else (AUTO, args.draft)
    speculative = SpeculativeConfig(*method, None, args.rounds, adaptive=False)
    sizes = {"max_model_len": 512, "max_num_seqs": len(QUESTIONS), "kv_cache_memory_bytes": 2 << 30}
    with patch("thinkgate.engine.startup.load.assemble", wraps=assemble) as assembling:
        first = build_core(
            EngineConfig(args.model, quantization=args.quantization, speculative=speculative, **sizes)
        )
    config, loaded, *rest = assembling.call_args.args

    tokenizer, requests = AutoTokenizer.from_pretrained(args.model), []
    for seed, question in enumerate(QUESTIONS):
        turns = [{"role": "user", "content": f"{question} Think step by step."}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        sampling = SamplingParams(seed=seed, temperature=0.6, top_k=20, top_p=0.95)
        requests.append(EngineCoreRequest(str(seed), prompt, args.max_tokens, sampling))
    expected = generate(
        assemble(replace(config, speculative=None), replace(loaded, draft=None), *rest), requests
    )
    print(*(repr(reply.answer[:200]) for reply in expected[:2]), sep="\n")
    if args.replay:
        texts = {
            r.id: torch.tensor(r.prompt_token_ids + reply.ids)
            for r, reply in zip(requests, expected, strict=True)
        }
        loaded = replace(loaded, target=Reciter(loaded.target.traits, texts))

    tokens, chain = sum(len(reply.ids) - 1 for reply in expected), None
    print(f"{tokens:,} tokens\n| Window | Tokens a step | Over the chain |\n|---|---|---|")
    for nodes in (None, *args.nodes):
        core = assemble(
            replace(config, speculative=replace(config.speculative, tree_nodes=nodes)), loaded, *rest
        )
        loaded.target.running = core.scheduler.running
        replies = generate(core, requests)
        assert [reply.ids for reply in replies] == [reply.ids for reply in expected], "a token changed"
        per_step = tokens / (tokens - sum(reply.last.accepted_tokens for reply in replies))
        chain = chain or per_step
        print(
            f"| {f'{nodes} nodes' if nodes else 'Chain'} | {per_step:.2f} | {per_step / chain:.2f} |",
            flush=True,
        )
    first.requests.close()


if __name__ == "__main__":
    main()
