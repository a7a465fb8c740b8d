import random

import pytest

from thinkgate.reasoning.loops import CHECK_EVERY, THOUGHT_LOOP


def first_alarm(tokens):
    lengths = range(CHECK_EVERY, len(tokens) + 1, CHECK_EVERY)
    return next((length for length in lengths if THOUGHT_LOOP.matches(tokens[:length])), None)


@pytest.mark.parametrize("period", [1, 2, 7, 100, 171, 300, 512])
def test_a_loop_is_seen_within_one_check_of_its_third_copy(period):
    rng = random.Random(period)
    start, passage = rng.choices(range(9, 999), k=77), [0, *rng.choices(range(9, 999), k=period - 1)]
    earliest = len(start) + max(512, 3 * period)
    assert earliest <= first_alarm(start + passage * (2000 // period + 1)) < earliest + CHECK_EVERY


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| {n} | 0 | 0 | none | none |\n" for n in range(300)),
        "".join(f"{n}. Check the next item: it is fine.\n" for n in range(300)),
        "".join(f"Step {n}:\n" + "0 0 0 0 0 0 0 0 0 0\n" * 20 for n in range(20)),
        "Let me copy the passage, and then once more. ".join([str(list(range(100)))] * 2),
    ],
    ids=["table", "list", "grids", "a quotation, twice"],
)
def test_tables_and_lists_raise_no_alarm(text):
    assert first_alarm(list(text.encode())) is None
