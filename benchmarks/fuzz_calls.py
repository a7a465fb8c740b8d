"""Fuzzes the tool call parser in every format. A failure prints its seed."""

import argparse
import itertools
import time

from tests.support.random_calls import fuzz_once


def main() -> None:
    parser = argparse.ArgumentParser(description="Fuzz the tool call parser.")
    parser.add_argument("--seconds", type=float, default=600)
    deadline = time.monotonic() + parser.parse_args().seconds
    for seed in itertools.count():
        try:
            fuzz_once(seed)
        except Exception:
            print(f"Seed {seed} failed.")
            raise
        if time.monotonic() > deadline:
            return print(f"{seed + 1} answers and {3 * seed + 3} damaged ones parsed with no failure.")


if __name__ == "__main__":
    main()
