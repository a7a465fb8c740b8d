"""A CPU step against the time to read its weights once, and the cost of verifying drafts.

The measures take turns, so that a drifting machine moves them together. Each figure is a median.
"""

import argparse
import gc
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.fidelity import run
from engine.build import build_core
from engine.config import EngineConfig
from engine.kernels.cpu.matrix import PackedMatrix
from engine.messages import Request, Sampling

PROMPT_TOKENS = 300


def packed_weights():
    return [each.data for each in gc.get_objects() if type(each) is PackedMatrix]


def read_once(weights, pool, threads):
    """numpy's integer maximum keeps up with the memory, and frees the GIL."""
    words = [each.flatten().view(torch.int32).chunk(threads) for each in weights]
    list(pool.map(lambda thread: [parts[thread].numpy().max() for parts in words], range(threads)))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    core = build_core(
        EngineConfig(args.model, device="cpu", dtype=args.dtype, quantization=args.quantization)
    )
    model, weights, threads = core.target.model, packed_weights(), torch.get_num_threads()
    sampling = Sampling(temperature=0.6, top_k=20, top_p=0.95)
    core.requests.add(Request("r", list(range(1000, 1000 + PROMPT_TOKENS)), 1000, sampling, ignore_eos=True))
    while len(core.requests.sequences["r"].tokens) == PROMPT_TOKENS:
        core.step(lambda *_: None)
    pool = ThreadPoolExecutor(threads)
    measures = {"reading the weights": lambda: read_once(weights, pool, threads)}
    measures["a whole step"] = lambda: core.step(lambda *_: None)
    for tokens in (1, 2, 4, 6, 8, 64):
        measures[f"a forward of {tokens}"] = lambda tokens=tokens: model.logits(
            run(model, 0, [1] * tokens)[-8:]
        )
    seconds = {name: [] for name in measures}
    for _ in range(args.rounds):
        for name, measure in measures.items():
            time.sleep(0.01)  # For the threads of the measure before to stop spinning.
            start = time.perf_counter()
            measure()
            seconds[name].append(time.perf_counter() - start)
    core.requests.close()
    print(f"{core.info.summary}\n{sum(each.nbytes for each in weights) / 1e9:.2f} GB of weights")
    for name, times in seconds.items():
        share = statistics.median(a / b for a, b in zip(seconds["reading the weights"], times, strict=True))
        print(f"{name:22}{statistics.median(times) * 1e3:8.1f} ms   reading takes {share:.0%} of that")


if __name__ == "__main__":
    main()
