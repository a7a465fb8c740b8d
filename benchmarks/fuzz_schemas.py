"""Fuzzes the schema analysis against jsonschema, and prints each seed that breaks a law.

python -m benchmarks.fuzz_schemas [--seconds 600] [--seed 0]

The seconds are processor time.
"""

import argparse
import random
import sys
import time
import traceback

from tests.support import random_schemas as laws
from tests.support.tokenizer import build_vocabulary
from tests.support.walks import Bench
from thinkgate.grammar.workers.fork_server import RECURSION_LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sys.setrecursionlimit(RECURSION_LIMIT)
    bench, seed, failures = Bench(build_vocabulary()), args.seed, 0
    deadline = time.process_time() + args.seconds
    while time.process_time() < deadline:
        chance = random.Random(seed)
        try:
            schema = laws.random_schema(chance)
            laws.hold_normal_form(chance, schema)
            laws.hold_masks(chance, schema, bench)
            laws.hold_tag(chance, laws.random_tag(chance), bench)
            laws.hold_junk(chance, bench)
        except Exception as error:
            failures += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {place.name}:{place.lineno}: {ascii(error)[:2000]}", flush=True)
        seed += 1
    print(f"{seed - args.seed} rounds, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
