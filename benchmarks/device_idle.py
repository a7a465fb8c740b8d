"""One step's time, and the share of it in which the device has nothing to run, from torch's profiler.

    python -m benchmarks.device_idle MODEL [--draft MODEL] [--sequences 1]

Without a GPU, torch's operators stand for the kernels, so idle time is that in Python and in the C kernels.
"""

import argparse
import time

from torch.profiler import DeviceType, ProfilerActivity, profile

from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core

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


def measure(config, sequences):
    core = build_core(config)
    for number in range(sequences):
        sampling, limit = (
            SamplingParams(seed=number, temperature=0.6, top_k=20, top_p=0.95),
            config.max_model_len - 16,
        )
        core.requests.add(
            EngineCoreRequest(str(number), list(range(100, 116)), limit, sampling, ignore_eos=True)
        )
    run(core, WARM_UP)
    started = time.perf_counter()
    run(core, STEPS)
    milliseconds = (time.perf_counter() - started) / STEPS * 1e3
    device = core.target.hidden.device.type.upper()
    with profile(activities=[getattr(ProfilerActivity, device)]) as trace:
        run(core, STEPS)
    core.requests.close()
    spans = [event.time_range for event in trace.events() if event.device_type == getattr(DeviceType, device)]
    return {"step_ms": milliseconds, "idle": idle_share([(span.start, span.end) for span in spans])}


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
    found = measure(
        EngineConfig(arguments.model, max_model_len=2048, speculative=speculative), arguments.sequences
    )
    print(f"{found['step_ms']:.2f} ms a step, {found['idle']:.1%} idle under the profiler")


if __name__ == "__main__":
    main()
