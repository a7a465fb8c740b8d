import random

import pytest

from thinkgate.reasoning.loops import CHECK_EVERY, THOUGHT_LOOP

PIECES = [bytes([byte]) for byte in range(256)] + [
    f" {a}o{b}".encode() for a in "ghjklmnpqrstvwxyz" * 2 for b in "ghjklmnpqrstvwxyz"
]


def first_alarm(tokens):
    lengths = range(CHECK_EVERY, len(tokens) + 1, CHECK_EVERY)
    return next((length for length in lengths if THOUGHT_LOOP.matches(tokens[:length], PIECES)), None)


@pytest.mark.parametrize("period", [1, 2, 7, 100, 171, 300, 512])
def test_a_loop_of_words_is_seen_within_one_check_of_its_fourth_copy(period):
    rng = random.Random(period)
    start, passage = rng.choices(range(256), k=77), rng.sample(range(256, len(PIECES)), period)
    earliest = len(start) + max(512, 4 * period)
    assert earliest <= first_alarm(start + passage * (2500 // period + 1)) < earliest + CHECK_EVERY


@pytest.mark.parametrize(("passage", "alarm"), [("0", 4096), ("| . ", 4096), ("我再想想。", 512)])
def test_a_loop_with_no_words_needs_a_far_longer_run(passage, alarm):
    assert first_alarm(list(passage.encode()) * 5000) == alarm


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| {n} | 0 | 0 | none | none |\n" for n in range(300)),
        "".join(f"{n}. Check the next item: it is fine.\n" for n in range(300)),
        "".join(f"Step {n}:\n" + "0 0 0 0 0 0 0 0 0 0\n" * 20 for n in range(20)),
        "Let me copy the passage, and then once more. ".join([str(list(range(100)))] * 3),
        str([[0] * 14] * 14),
        ("| . " * 30 + "|\n") * 30,
        ("00 ff de ad " * 4 + "\n") * 64,
        str([[False] * 20] * 20),
        "0." + "142857" * 500,
        ("wall " * 20 + "\n") * 20,
        ("口" * 30 + "\n") * 30,
        "| not set | no owner yet |\n" * 100,
        "None " * 600,
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_what_a_thought_may_really_write_raises_no_alarm(text):
    assert first_alarm(list(text.encode())) is None
