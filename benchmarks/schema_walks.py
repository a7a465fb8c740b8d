"""Random walks through the masks of real schemas, validated by a strict parser and stock jsonschema.

python -m benchmarks.schema_walks DATA --tokenizer MODEL [--walks 3]

DATA is as for `benchmarks.schemas`. Exits with 1 if an invalid answer would have reached a client.
"""

import argparse
import random
import re
import sys
from collections import Counter

from benchmarks.schemas import read_entries
from tests.support.walks import LocalCompiler, Walker, oracle, strict_parse
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.grammar.constraints import ConstraintError


def outcome(grammar, schema, answer):
    if answer is None:
        return "unfinished"
    if grammar.violation(answer):
        return "resampled" if grammar.checked_afterwards else "WRONG: got past the masks"
    try:
        return "valid" if oracle(schema).is_valid(strict_parse(answer)) else "WRONG: invalid"
    except re.error:
        return "has a pattern that Python cannot read"
    except ValueError:
        return "WRONG: not strict JSON"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--walks", type=int, default=3)
    args = parser.parse_args()
    vocabulary = Checkpoint.find(args.tokenizer, weights=False).vocabulary()
    compiler, walker, counts = LocalCompiler(vocabulary), Walker(vocabulary, random.Random(0)), Counter()
    for entry in read_entries(args.data):
        try:
            grammar = compiler.grammar(entry["schema"])
        except ConstraintError:
            continue
        for _ in range(args.walks):
            answer = walker.walk(grammar.matcher(), 1000)
            counts[result := outcome(grammar, entry["schema"], answer)] += 1
            if result.startswith("WRONG"):
                print(f"{entry['name']}: {result}: {grammar.violation(answer)} {answer[:300]!r}", flush=True)
    print(dict(counts))
    return any(result.startswith("WRONG") for result in counts)


if __name__ == "__main__":
    sys.exit(main())
