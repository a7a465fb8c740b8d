"""The share of drafts that the server accepts from the heads that `benchmarks.train_heads` made.

    python -m benchmarks.head_acceptance OUTPUT [more flags for the server]

The prompts are not among those of the training, and no grammar helps. Exits 1 unless both shares pass 0.5.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.model_server import serving

DRAFTS = 3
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


def ask(url, seed):
    body = {"messages": [{"role": "user", "content": PROMPTS[seed]}], "max_tokens": 256, "seed": seed}
    body |= {"model": "heads", "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status()


def counts(url):
    """By (name, position), with None for a metric that has no positions."""
    totals = Counter()
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for sample in family.samples:
            name = sample.name.removeprefix("thinkgate:spec_decode_num_").removesuffix("_total")
            totals[name, sample.labels.get("position")] += sample.value
    return totals


def measure(folder, flags, **speculative):
    speculative |= {"num_speculative_tokens": DRAFTS, "adaptive": False}
    flags = ["--served-model-name", "heads", "--max-model-len", "1024", *flags]
    with serving(folder / "mtp", *flags, speculative=speculative) as url, ThreadPoolExecutor(16) as clients:
        list(clients.map(lambda seed: ask(url, seed), range(len(PROMPTS))))
        totals = counts(url)
    drafted, accepted = totals["draft_tokens", None], totals["accepted_tokens", None]
    by_position = [
        totals["accepted_tokens_per_pos", position] / totals["draft_tokens_per_pos", position]
        for position in map(str, range(DRAFTS))
    ]
    print(
        f"{speculative['method']}: {accepted / drafted:.3f} of {drafted:.0f} drafts accepted; by position "
        f"{', '.join(f'{share:.3f}' for share in by_position)}; "
        f"{1 + accepted / totals['drafts', None]:.2f} tokens a step"
    )
    return accepted / drafted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    arguments, flags = parser.parse_known_args()
    shares = [
        measure(arguments.folder, flags, method="mtp"),
        measure(arguments.folder, flags, method="eagle3", model=str(arguments.folder / "eagle3")),
    ]
    return int(min(shares) <= 0.5)


if __name__ == "__main__":
    sys.exit(main())
