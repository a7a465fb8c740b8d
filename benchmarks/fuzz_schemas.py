"""Fuzzes the schema analysis against jsonschema, and prints each seed that breaks an invariant.

python -m benchmarks.fuzz_schemas [--seconds 600] [--seed 0]

The seconds are processor time.
"""

import argparse
import random
import sys
import time
import traceback

from tests.support import random_schemas as invariants
from tests.support.tokenizer import build_vocabulary
from tests.support.walks import LocalCompiler
from thinkgate.grammar.workers.fork_server import RECURSION_LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sys.setrecursionlimit(RECURSION_LIMIT)
    compiler, seed, failures = LocalCompiler(build_vocabulary()), args.seed, 0
    deadline = time.process_time() + args.seconds
    while time.process_time() < deadline:
        rng = random.Random(seed)
        try:
            schema = invariants.random_schema(rng)
            invariants.check_normal_form(rng, schema)
            invariants.check_masks(rng, schema, compiler)
            invariants.check_tag(rng, invariants.random_tag(rng), compiler)
            invariants.check_junk(rng, compiler)
            invariants.check_cached_masks(rng, invariants.random_constraint(rng), compiler)
        except Exception as error:
            failures += 1
            location = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {location.name}:{location.lineno}: {ascii(error)[:2000]}", flush=True)
        seed += 1
    print(f"{seed - args.seed} rounds, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
