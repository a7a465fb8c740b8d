"""The tokens that a step commits with each drafter that `benchmarks.train_drafters` made.

    python -m benchmarks.drafter_acceptance MODEL OUTPUT [more flags for the server]

A miswired drafter changes no token and only guesses badly, so counting is the check. The prompts are not among those
of the training, drafts have a fixed length, and nothing is timed. Exits 1 if a reply differs from the one without
drafts, or if a drafter commits fewer than --min-tokens a step with no grammar.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.model_server import serving

PROMPTS = [
    "Why is the sky blue?",
    "Plan a weekend in Lisbon.",
    "How do vaccines work?",
    "Give me one tip for sleeping better.",
    "Is seventeen a prime number?",
    "Make up a hero for my game.",
    "Here is an invoice from a florist. Read it.",
    "Sort this support ticket: I cannot log in.",
] * 2
HERO = {
    "name": {"type": "string", "maxLength": 80},
    "age": {"type": "integer"},
    "role": {"enum": ["mage", "warrior"]},
}
SCHEMA = {"type": "object", "properties": HERO, "required": list(HERO), "additionalProperties": False}
JOBS = {
    "no grammar": [(prompt, {}) for prompt in PROMPTS],
    "under a schema": [("Make up a hero for my game.", {"structured_outputs": {"json": SCHEMA}})] * 16,
}


def ask(url, seed, job):
    body = {"messages": [{"role": "user", "content": job[0]}], "max_tokens": 256, "seed": seed} | job[1]
    body |= {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None)
    return response.raise_for_status().json()["choices"][0]["message"]


def counts(url):
    """Summed over the labels."""
    totals = Counter()
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for sample in family.samples:
            totals[sample.name.removeprefix("thinkgate:spec_decode_num_")] += sample.value
    return totals


def measure(model, flags, speculative):
    """For each job, its name, its replies and the tokens that a step committed."""
    flags = ["--max-model-len", "1024", "--no-show-schema", *flags]
    with serving(model, *flags, speculative=speculative) as url, ThreadPoolExecutor(16) as clients:
        for name, jobs in JOBS.items():
            before = counts(url)
            replies = list(clients.map(partial(ask, url), range(len(jobs)), jobs))
            added = counts(url) - before
            yield name, replies, 1 + added["accepted_tokens_total"] / max(added["drafts_total"], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--min-tokens", type=float, default=1.5)
    arguments, flags = parser.parse_known_args()
    folders = sorted(path.parent for path in arguments.folder.glob("*/config.json"))
    if not folders:
        parser.error(f"{arguments.folder} holds no drafter")
    expected = {name: replies for name, replies, _ in measure(arguments.model, flags, {"method": "none"})}
    failed = False
    for folder in folders:
        # An MTP head is saved inside a copy of the model.
        model, drafter = (folder, "mtp") if folder.name == "mtp" else (arguments.model, str(folder))
        for name, replies, tokens in measure(model, flags, {"model": drafter, "adaptive": False}):
            same = replies == expected[name]
            print(
                f"{folder.name}, {name}: {tokens:.2f} tokens a step{'' if same else ', and REPLIES DIFFER'}"
            )
            failed |= not same or (name == "no grammar" and tokens < arguments.min_tokens)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
