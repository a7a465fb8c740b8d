"""The tuner's table: each chosen kernel beside its rivals, and beside the time that reading its bytes takes."""

import torch

from thinkgate.engine.kernels.tuning.results import ResultCache
from thinkgate.engine.kernels.tuning.stopwatch import Stopwatch


def read_rate(device):
    """Bytes a second, from summing a GiB."""
    values, stopwatch = torch.rand(1 << 28, device=device), Stopwatch(torch.device(device))
    values.sum()
    return 1e6 * values.nbytes / stopwatch.microseconds([stopwatch.capture(values.sum)])[0]


def kernel_rows(triton_cache, bytes_per_second):
    files = triton_cache.glob("thinkgate/*.json")
    results = [result for path in files for result in ResultCache(path).results.values()]
    results.sort(key=lambda result: (result.name, result.operation, result.band))
    return [row(result, index, bytes_per_second) for result in results for index in range(len(result.cases))]


def row(result, index, bytes_per_second):
    def outcome(timing):
        if timing.microseconds:
            return f"{timing.candidate}: {timing.microseconds[index]:.1f}"
        return f"{timing.candidate}: {'dropped' if timing.problem else 'not tried'}"

    case, chosen = result.cases[index], result.timings[result.winner]
    microseconds = chosen.microseconds[index]
    read = result.bytes_read and 1e6 * result.bytes_read[index] / bytes_per_second
    return {
        "Operation": f"{result.name}: {result.operation}",
        "Tokens": f"{case.tokens}" + f", in {case.requests} of context {case.context:,}" * bool(case.context),
        "Chosen": chosen.candidate,
        "us": f"{microseconds:.1f}",
        "Over the time to read its bytes": f"{microseconds / read:.2f}" if read else "",
        "Others, us": "; ".join(outcome(timing) for timing in result.timings if timing is not chosen),
    }
