"""The matchers' time for a window of four drafts, by the answer's length and by how many share a grammar.

    python -m benchmarks.schema_masks [--tokenizer MODEL] [--threads N]

Each of 64 sequences writes an answer of its own. Two drafts of each window are rejected. A window takes five masks.
"""

import argparse
import json
import random
import time
from contextlib import closing

import numpy as np

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.grammar.backends.batch import MaskFiller
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import GrammarSettings, JsonSchema

SEQUENCES, DRAFTS, KEPT = 64, 4, 2
WORDS = (
    "blue",
    "widget,",
    "large",
    "steel",
    "bolt",
    "(spare)",
    "naïve",
    "螺丝",
    "40mm",
    "for",
    "the",
    "frame",
)
FIELDS = {"line": "integer", "description": "string", "unit_price": "number", "taxable": "boolean"}


def invoice(title):
    properties = {name: {"type": kind} for name, kind in FIELDS.items()}
    item = {"type": "object", "properties": properties, "required": list(FIELDS)}
    return JsonSchema(json.dumps({"title": title, "type": "array", "items": item}))


def answer(rng, lines):
    def values(line):
        words = " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))
        return line, words, round(rng.lognormvariate(3, 2), 2), rng.random() < 0.5

    items = [dict(zip(FIELDS, values(line), strict=True)) for line in range(lines)]
    return json.dumps(items, ensure_ascii=False)


def window_microseconds(vocabulary, grammars, length, windows, filler):
    rngs = map(random.Random, range(SEQUENCES))
    answers = [vocabulary.encode(answer(rng, (length + 4 * windows) // 20 + 2)) for rng in rngs]
    matchers = [grammars[index % len(grammars)].matcher() for index in range(SEQUENCES)]
    table, rows = np.zeros((SEQUENCES, (len(vocabulary) + 31) // 32), np.int32), range(SEQUENCES)
    for matcher, tokens in zip(matchers, answers, strict=True):
        assert all(map(matcher.accept, tokens[:length]))
        matcher.commit()
    started = time.perf_counter()
    for position in range(length, length + windows * (KEPT + 1), KEPT + 1):
        for index in range(DRAFTS + 1):
            assert not filler.fill(matchers, table, rows)
            for matcher, tokens in zip(matchers, answers, strict=True) if index < DRAFTS else ():
                assert matcher.accept(tokens[position + index])
        for matcher, tokens in zip(matchers, answers, strict=True):
            matcher.rollback(DRAFTS - KEPT)
            matcher.accept(tokens[position + KEPT])
            matcher.commit()
    return (time.perf_counter() - started) / windows / SEQUENCES * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    vocabulary = Checkpoint.find(arguments.tokenizer, weights=False).vocabulary()
    filler, lengths = MaskFiller(arguments.threads), (50, 1000, 8000)
    print(f"{'µs a window, by tokens written':32}", *(f"{length:>6}" for length in lengths))
    with closing(Compiler(vocabulary, GrammarSettings())) as compiler:
        for name, count, windows in (("one grammar", 1, 200), ("a new grammar each", SEQUENCES, 60)):
            times = []
            for length in lengths:
                grammars = [compiler.compile(invoice(f"{name} {length} {n}")).result() for n in range(count)]
                times.append(window_microseconds(vocabulary, grammars, length, windows, filler))
            print(f"{name:32}", *(f"{each:6.0f}" for each in times), flush=True)


if __name__ == "__main__":
    main()
