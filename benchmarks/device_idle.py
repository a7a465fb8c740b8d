"""One step's time, and the share of it in which the device has nothing to run, from torch's profiler.

    python -m benchmarks.device_idle MODEL [--draft MODEL] [--sequences 1]

Without a GPU, torch's operators stand for the kernels, so idle time is the time spent in Python.
"""

import argparse
import time

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from engine.build import build_core
from engine.config import EngineConfig, SpeculativeConfig
from engine.messages import Request, Sampling

WARM_UP, STEPS = 20, 50


def idle_share(intervals):
    """The part of their whole span that no (start, end) covers."""
    intervals = sorted(intervals)
    idle, reached = 0.0, intervals[0][0]
    for start, end in intervals:
        idle += max(start - reached, 0)
        reached = max(reached, end)
    return idle / (reached - intervals[0][0])


def run(core, steps):
    for _ in range(steps):
        core.step(lambda outputs, stats: None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", metavar="MODEL")
    parser.add_argument("--drafts", type=int, default=4, help="the fixed draft length")
    parser.add_argument("--sequences", type=int, default=1)
    arguments = parser.parse_args()
    speculative = arguments.draft and SpeculativeConfig(
        "draft_model", arguments.draft, num_speculative_tokens=arguments.drafts, adaptive=False
    )
    core = build_core(EngineConfig(arguments.model, max_model_len=2048, speculative=speculative))
    for number in range(arguments.sequences):
        sampling = Sampling(seed=number, temperature=0.6, top_k=20, top_p=0.95)
        core.requests.add(Request(str(number), list(range(1000, 1064)), 1900, sampling, ignore_eos=True))
    run(core, WARM_UP)
    started = time.perf_counter()
    run(core, STEPS)
    milliseconds = (time.perf_counter() - started) / STEPS * 1e3
    device = "CUDA" if torch.cuda.is_available() else "CPU"
    with profile(activities=[getattr(ProfilerActivity, device)]) as trace:
        run(core, STEPS)
    core.requests.close()
    spans = [event.time_range for event in trace.events() if event.device_type == getattr(DeviceType, device)]
    idle = idle_share([(span.start, span.end) for span in spans])
    print(f"{device}: {milliseconds:.2f} ms a step, {idle:.1%} idle under the profiler")


if __name__ == "__main__":
    main()
