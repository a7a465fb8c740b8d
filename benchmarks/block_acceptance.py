"""The tokens that a step commits with the block drafters that `benchmarks.train_block_drafters` made.

    python -m benchmarks.block_acceptance MODEL OUTPUT

The prompts are not among those of the training, and prompt lookup is off. Nothing is timed. Exits 1 unless DFlash
commits 3 tokens a step with no grammar, masks raise that in a constrained answer, and no token ever changes.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.head_acceptance import PROMPTS
from tests.support.scripted import generate
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.spec_decode.methods import AUTO, OWN_LENGTH
from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


TEXT = {"type": "string", "maxLength": 80}
SCHEMAS = {
    "Make up a hero for my game.": record(
        name=TEXT, age={"type": "integer"}, role={"enum": ["mage", "warrior", "healer"]}
    ),
    "Sort this support ticket: I cannot log in.": record(
        category={"enum": ["billing", "bug", "feature", "account"]},
        priority={"enum": ["low", "normal", "high", "urgent"]},
        summary=TEXT,
        tags={"type": "array", "items": TEXT, "maxItems": 4},
        needs_human={"type": "boolean"},
    ),
}
PRICE = 0.1  # In place of the one that the engine would time.


def requests_for(tokenizer, jobs):
    requests = []
    for seed, (prompt, schema) in enumerate(jobs):
        chat = [{"role": "user", "content": prompt}]
        token_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        sampling = SamplingParams(seed=seed, temperature=0.6, top_k=20, top_p=0.95)
        constraint = schema and JsonSchema(json.dumps(schema))
        requests.append(EngineCoreRequest(str(seed), token_ids, 400, sampling, constraint, Phase.UNDECIDED))
    return requests


def measure(config, requests, phases):
    """The replies' tokens, and the tokens that a step in these phases commits and the drafts that it verifies."""
    core, stats = build_core(config), []
    replies = generate(core, requests, stats)
    core.requests.close()
    totals = Counter()
    for report in stats:
        for (phase, drafts, accepted), count in report.windows.items():
            totals.update(
                {"steps": count, "drafts": count * drafts, "tokens": count * (1 + accepted)}
                if phase in phases
                else {}
            )
    steps = max(totals["steps"], 1)
    return [reply.ids for reply in replies], totals["tokens"] / steps, totals["drafts"] / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reasoning-parser", default="qwen3")
    arguments = parser.parse_args()
    plain = EngineConfig(
        arguments.model, max_model_len=512, max_num_seqs=16, reasoning=find_format(arguments.reasoning_parser)
    )
    tokenizer = Checkpoint.find(arguments.model).tokenizer
    free = requests_for(tokenizer, [(prompt, None) for prompt in PROMPTS]), set(Phase)
    constrained = requests_for(tokenizer, list(SCHEMAS.items()) * 8), {Phase.ANSWER}
    rows = {
        "No grammar": (free, {}),
        "A schema's answer, drafts unmasked": (constrained, {"mask_drafts": False, "forced_tokens": False}),
        "With masks": (constrained, {"forced_tokens": False}),
        "With masks and forced tokens": (constrained, {}),
        f"That, by confidence at a price of {PRICE}": (
            constrained,
            {"adaptive": True, "prompt_lookup": False},
        ),
    }
    expected, found = {id(job): measure(plain, *job)[0] for job in (free, constrained)}, {}
    for name in ("dflash", "dspark"):
        fixed = SpeculativeConfig(AUTO, str(arguments.folder / name), None, OWN_LENGTH, adaptive=False)
        for label, (job, changes) in rows.items():
            if name == "dspark" or "adaptive" not in changes:
                with patch.multiple(
                    DraftPolicy, draft_price=PRICE, round_price=0, choose=lambda self, _: self._max_drafts
                ):
                    ids, tokens, drafts = measure(replace(plain, speculative=replace(fixed, **changes)), *job)
                if ids != expected[id(job)]:
                    sys.exit(f"{name} changed a token: {label}")
                print(f"{name}: {label}: {tokens:.2f} tokens a step, from {drafts:.2f} drafts", flush=True)
                found[name, label] = tokens
    free_tokens, unmasked, masked, _ = (tokens for (name, _), tokens in found.items() if name == "dflash")
    return int(free_tokens < 3 or masked <= unmasked)


if __name__ == "__main__":
    sys.exit(main())
