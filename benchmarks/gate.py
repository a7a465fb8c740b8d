"""The gate's cost for one reasoning token (push and commit), early and late in a long thought.

python -m benchmarks.gate [--tokenizer MODEL]
"""

import argparse
import time
from itertools import cycle, islice

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.core.sequence_factory import SequenceFactory
from thinkgate.engine.protocol import EngineCoreRequest
from thinkgate.grammar.constraints import JsonSchema, Tool, ToolUse
from thinkgate.reasoning.formats import Phase, ReasoningFormat

THOUGHT = (
    "Step 4: if a < b, the sum is 12, so the <b>second</b> case holds. Let me check that again, since the "
    "invoice lists three items and only two of them are taxable. That gives a total of 14.50, as expected.\n"
)
SCHEMA = JsonSchema("{}")
TEXT_MARKERS = ReasoningFormat("text", "<reason>", "</reason>", call_opener_ends_reasoning=True)
SPAN = 1000


def microseconds(factory, constraint, tokens, length):
    """Over the last SPAN tokens before `length`; the best of five runs."""
    best = float("inf")
    for _ in range(5):
        gate = factory.create(
            EngineCoreRequest("", [0], 10**6, constraint=constraint, first_phase=Phase.REASONING)
        ).gate
        stream = cycle(tokens)
        for count in (length - SPAN, SPAN):
            batch, started = list(islice(stream, count)), time.thread_time()
            for token in batch:
                gate.push(token)
                gate.commit()
        best = min(best, time.thread_time() - started)
        assert not gate.answering
    return best / SPAN * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    vocabulary = Checkpoint.find(parser.parse_args().tokenizer, weights=False).vocabulary()
    special = next(text for text, token in vocabulary.added.items() if token not in vocabulary.end_of_turn)
    cases = {
        "one special token": (ReasoningFormat("special", end=special), SCHEMA),
        "text marker": (TEXT_MARKERS, SCHEMA),
        "text marker and DSML opener": (TEXT_MARKERS, ToolUse("deepseek_v4", (Tool("f", "{}"),))),
    }
    lengths = (2_000, 16_000, 64_000)
    print(f"{'µs a token at':30}", *(f"{length:>8,}" for length in lengths))
    for name, (form, constraint) in cases.items():
        factory, tokens = SequenceFactory(vocabulary, form), vocabulary.encode(THOUGHT)
        print(f"{name:30}", *(f"{microseconds(factory, constraint, tokens, n):8.2f}" for n in lengths))


if __name__ == "__main__":
    main()
