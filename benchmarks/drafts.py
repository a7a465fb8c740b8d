"""What lookup and confidence gain each drafter, on thinking, extraction and copying a document.

    python -m benchmarks.drafts HuggingFaceTB/SmolLM3-3B --draft self --dtype bfloat16
    python -m benchmarks.drafts HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct

Each setting has an engine of its own, on the same weights and the same cached prompts. All write the same reply,
one step at a time in turns, so that a machine's drift hits them alike. A model that has no reasoning format
thinks aloud in its answer. Set GOMP_SPINCOUNT=3000, as the server does for its engine, or torch's idle threads
will halve the speed of a long window.
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from unittest.mock import patch

from transformers import AutoTokenizer

from benchmarks.race import extract
from thinkgate.engine.config import LOOKUP_ONLY, EngineConfig, SpeculativeConfig
from thinkgate.engine.core.engine_core import EngineCore
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.assemble import assemble
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, detect_format

QUESTIONS = (
    "A bakery sells rolls at 40 cents each, or 12 for 4 dollars. What is the least that 30 rolls can cost?",
    "Two trains start 210 km apart and drive towards each other at 60 and 80 km/h. When do they meet?",
)
CODE = """def summarize(orders, rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = sum(line["quantity"] * line["price"] for line in order["lines"])
        totals[order["customer"]] = totals.get(order["customer"], 0) + price * (1 + rate)
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [f"{customer}: {total:.2f}" for customer, total in ranked]"""
LETTER = (
    "The harbour office will close at noon on Friday, while the north pier is resurfaced. Boats that are moored "
    "there must be moved by Thursday evening, and owners who cannot come in person should leave a key with the "
    "warden. Fuel will be sold from the south quay as usual. We expect the work to take nine days, unless it rains."
)
JOBS = {
    "thinking": [(f"{question} Think step by step.", None) for question in QUESTIONS],
    "extraction": [extract(number, None)[:2] for number in range(2)],
    "copying": [
        (f"Rename `rate` to `tax`, and give only the code.\n\n```python\n{CODE}\n```", None),
        (f"Repeat this notice word for word, but change Friday to Monday.\n\n{LETTER}", None),
    ],
}


@dataclass
class Setting:
    core: EngineCore
    totals: Counter = field(default_factory=Counter)
    tokens: list = field(default_factory=list)

    def receive(self, outputs, _):
        self.tokens += [token for output in outputs for token in output.tokens]

    def step(self, draft_work):
        before, started, decoding = draft_work.copy(), time.perf_counter(), bool(self.tokens)
        self.core.requests.drain_inbox()
        if self.core.step(self.receive):
            # The first step reads the end of the prompt, so only its drafting counts.
            seconds = time.perf_counter() - started if decoding else self.core._drafting_seconds or 0
            self.totals += draft_work - before + Counter(seconds=seconds, steps=decoding)


def build_settings(config):
    """They share a block pool, which is the first one's: with a draft's KV in each block, it is the smallest."""
    with patch("thinkgate.engine.startup.load.assemble", wraps=assemble) as assembling:
        first = build_core(config)
    config, loaded, *rest = assembling.call_args.args
    drafter, alone = config.speculative, replace(loaded, draft=None)
    plain = {"prompt_lookup": False, "use_confidence": False}
    variants = {
        "No drafts": (None, alone),
        "ngram alone": (SpeculativeConfig("ngram", **plain), alone),
        "No drafter: lookup": (LOOKUP_ONLY, alone),
        "The drafter alone": (replace(drafter, **plain), loaded),
        "with lookup": (replace(drafter, use_confidence=False), loaded),
        "with confidence": (replace(drafter, prompt_lookup=False), loaded),
    }
    cores = {
        name: assemble(replace(config, speculative=speculative), models, *rest)
        for name, (speculative, models) in variants.items()
    }
    for core in cores.values():
        core.scheduler.pool = core.scheduler.blocks.pool = first.scheduler.pool
    return {name: Setting(core) for name, core in (cores | {"with both": first}).items()}, loaded.draft


def count_work(draft):
    work, forward, logits = Counter(), draft.forward, draft.logits

    def counted(batch):
        work["forwards"] += 1
        return forward(batch)

    def timed(hidden):
        started, result = time.perf_counter(), logits(hidden)
        work["logit seconds"] += time.perf_counter() - started
        return result

    draft.forward, draft.logits = counted, timed
    return work


def run(settings, request, draft_work):
    warming = Setting(settings["with both"].core)
    warming.core.requests.add(replace(request, max_tokens=1))
    while warming.core.requests.sequences:
        warming.step(draft_work)
    for setting in settings.values():
        setting.tokens = []
        setting.core.requests.add(request)
    while running := [each for each in settings.values() if each.core.requests.sequences]:
        min(running, key=lambda each: len(each.tokens)).step(draft_work)
    for setting in settings.values():
        setting.core.step(setting.receive)
        setting.totals["tokens"] += len(setting.tokens) - 1
    assert len({tuple(token.id for token in each.tokens) for each in settings.values()}) == 1, (
        "a token changed"
    )
    return b"".join(token.reasoning + token.answer for token in settings["No drafts"].tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--spec-tokens", type=int, default=SpeculativeConfig.num_speculative_tokens)
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    reasoning = detect_format(tokenizer.chat_template)
    method = ("self", None) if args.draft == "self" else ("draft_model", args.draft)
    speculative = SpeculativeConfig(*method, num_speculative_tokens=args.spec_tokens)
    sizes = {"max_model_len": 1024, "max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 30}
    settings, draft = build_settings(
        EngineConfig(args.model, dtype=args.dtype, speculative=speculative, reasoning=reasoning, **sizes)
    )
    draft_work = count_work(draft)
    for job in args.jobs:
        for seed, (text, schema) in enumerate(JOBS[job]):
            thinking = job == "thinking" and reasoning is not None
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}],
                add_generation_prompt=True,
                enable_thinking=thinking,
                return_dict=False,
            )
            request = EngineCoreRequest(
                f"{job} {seed}",
                prompt,
                args.max_tokens,
                SamplingParams(seed=seed, temperature=0.6, top_k=20, top_p=0.95),
                schema and JsonSchema(json.dumps(schema)),
                Phase.UNDECIDED if thinking else Phase.ANSWER,
            )
            print(repr(run(settings, request, draft_work).decode(errors="replace")))
        print(
            f"\n| {job} | Tokens a step | Draft forwards a token | Tokens/s | Time in the draft's LM head |"
        )
        for name, setting in settings.items():
            totals, setting.totals = setting.totals, Counter()
            tokens, seconds = totals["tokens"], totals["seconds"]
            figures = (
                f"{tokens / totals['steps']:.2f} | {totals['forwards'] / tokens:.2f} | {tokens / seconds:.1f}"
            )
            print(f"| {name} | {figures} | {totals['logit seconds'] / seconds:.1%} |", flush=True)
    settings["with both"].core.requests.close()


if __name__ == "__main__":
    main()
