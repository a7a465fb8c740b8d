"""A CPU step against the time to read its weights once, and the cost of verifying drafts.

The measures take turns, so that a drifting machine moves them together. Each figure is a median.
"""

import argparse
import ctypes
import gc
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.fidelity import run
from thinkgate.engine.config import EngineConfig
from thinkgate.engine.kernels.cpu.matrix import PackedMatrix
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core

PROMPT_TOKENS = 300


def packed_weights():
    return [each.data for each in gc.get_objects() if type(each) is PackedMatrix]


def reader(weights):
    """A function that reads all of `weights` on every thread."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read_memory.c"), f"{folder}/read.so"
        subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        read = ctypes.CDLL(library).read_memory
    read.argtypes, threads = (ctypes.c_void_p, ctypes.c_size_t), torch.get_num_threads()
    spans = [(each.data_ptr(), each.nbytes // 8) for each in weights]
    pool, shares = (
        ThreadPoolExecutor(threads),
        [
            [(start + 8 * (words // threads) * thread, words // threads) for start, words in spans]
            for thread in range(threads)
        ],
    )
    return lambda: list(pool.map(lambda share: [read(*span) for span in share], shares))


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
    model, weights = core.target.model, packed_weights()
    sampling = SamplingParams(temperature=0.6, top_k=20, top_p=0.95)
    core.requests.add(
        EngineCoreRequest("r", list(range(1000, 1000 + PROMPT_TOKENS)), 1000, sampling, ignore_eos=True)
    )
    while len(core.requests.sequences["r"].tokens) == PROMPT_TOKENS:
        core.step(lambda *_: None)
    measures = {"reading the weights": reader(weights)}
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
