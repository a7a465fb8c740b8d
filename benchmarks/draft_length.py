"""How close the chosen draft length comes to the best fixed one, in a simulation.

    python -m benchmarks.draft_length [--costs FILE]
    python -m benchmarks.draft_length --measure MODEL --draft MODEL > FILE

The simulation drives the engine's own policy from a cold start, its trials included. Step times come from a
table of {sequences: [seconds at length 0, 1, ...]}, with 5% noise. One step in ten also runs a prompt, and a
draft that has rested pays for its backlog.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from tests.support.length_simulation import share_of_best
from thinkgate.engine.spec_decode.policy import DraftPolicy

MAX_LENGTH = 6
SEQUENCES = (1, 2, 8, 32, 64, 128, 256)
ACCEPTANCES = (0.3, 0.5, 0.7, 0.9)
COSTS = Path(__file__).parent / "data"


def measure(model, draft):
    """The median step of sequences that are reasoning, at each fixed length."""
    from thinkgate.engine.config import EngineConfig, SpeculativeConfig
    from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
    from thinkgate.engine.startup.load import build_core

    speculative = SpeculativeConfig("draft_model", draft, num_speculative_tokens=MAX_LENGTH, adaptive=False)
    core = build_core(EngineConfig(model, max_model_len=1024, speculative=speculative))
    table = {}
    for sequences in SEQUENCES:
        for number in range(len(core.requests.sequences), sequences):
            sampling = SamplingParams(seed=number, temperature=0.6, top_k=20, top_p=0.95)
            core.requests.add(
                EngineCoreRequest(str(number), list(range(1000, 1064)), 960, sampling, ignore_eos=True)
            )
        for length in range(MAX_LENGTH + 1):
            core.policy, times = DraftPolicy(length, adaptive=False), []
            for _ in range(5):
                started = time.perf_counter()
                core.step(lambda outputs, stats: None)
                times.append(time.perf_counter() - started)
            table.setdefault(sequences, []).append(round(statistics.median(times[2:]), 5))
        for number in range(sequences):
            core.requests.abort(str(number))
    core.requests.close()
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--costs", type=Path, nargs="+", default=sorted(COSTS.glob("step_costs_*.json")))
    parser.add_argument("--measure", metavar="MODEL")
    parser.add_argument("--draft", metavar="MODEL")
    arguments = parser.parse_args()
    if arguments.measure:
        json.dump({"seconds": measure(arguments.measure, arguments.draft)}, sys.stdout)
        return
    for path in arguments.costs:
        print(f"{path.name}: share of the best fixed length's speed, the worst of three seeds")
        print("sequences", *(f"{acceptance:6}" for acceptance in ACCEPTANCES))
        for sequences, costs in json.loads(path.read_text())["seconds"].items():
            shares = (
                min(share_of_best(costs, int(sequences), a, seed) for seed in range(3)) for a in ACCEPTANCES
            )
            print(f"{sequences:>9}", *(f"{share:6.3f}" for share in shares), flush=True)


if __name__ == "__main__":
    main()
