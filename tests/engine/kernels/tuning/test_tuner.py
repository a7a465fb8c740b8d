"""The tuner on a toy operation with real values, and a stopwatch whose times are scripted."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from tests.support.gpus import GPUS
from thinkgate.engine.config import KernelFailure
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.tuning.operation import Case, Operation
from thinkgate.engine.kernels.tuning.results import ResultCache, winners

tuner_module = pytest.importorskip("thinkgate.engine.kernels.tuning.tuner")

GPU = GPUS["H100"].gpu
BENCH = SimpleNamespace()
"""The scripted times, the runs so far, and the choices of the current start."""


@dataclass(frozen=True)
class Double(Operation):
    name, bands = "doubling", (4, 16)
    ways: tuple[str, ...]
    contexts: tuple[int, ...] = (0,)

    def candidates(self, gpu, band):
        return self.ways

    def cases(self, band, longest_context):
        return [Case(band, 1, min(context, longest_context)) for context in self.contexts]

    def operands(self, case, device):
        if case.context > BENCH.room:
            raise torch.OutOfMemoryError
        return case, torch.randn(case.tokens, 8)

    def run(self, way, operands):
        case, inputs = operands
        BENCH.runs.append((way, case, inputs))
        BENCH.faulted |= way == "faulting" and torch.empty(1).isnan().item()  # Not in a dry run.
        output = torch.empty_like(inputs)
        if way == "uncompilable":
            raise RuntimeError("out of resource: shared memory")
        rows = {"lazy": 0, "whole tiles": len(inputs) // 4 * 4}.get(way, len(inputs))
        output[:rows] = inputs[:rows] * (2.2 if way == "wrong" else 2)
        return [output]

    def reference(self, operands):
        return [2 * operands[1]]

    def bytes_read(self, case):
        return 1


@dataclass(frozen=True)
class Layer(Double):
    name, stage = "layer", 1

    def run(self, way, operands):
        part = Double((f"{way} a", f"{way} b"))
        return part.run(BENCH.choices.of(part, operands[0].tokens), operands)


class ScriptedStopwatch:
    def __init__(self, device):
        pass

    def copies(self, bytes_read):
        return 3

    def capture(self, launch):
        before = len(BENCH.runs)
        launch()
        BENCH.graphs.append(BENCH.runs[before:])
        return BENCH.graphs[-1]

    def microseconds(self, graphs):
        return [sum(BENCH.times(way, case) for way, case, _ in graph) for graph in graphs]

    def synchronize(self):
        if BENCH.faulted:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns the choices for 3 and 100 tokens."""
    monkeypatch.setattr(tuner_module, "Stopwatch", ScriptedStopwatch)

    def run(operation, times, seconds=60, room=1 << 20, folder=tmp_path, version="3.7.1"):
        BENCH.times = times if callable(times) else lambda way, case: times.get(way, 1)
        BENCH.runs, BENCH.graphs, BENCH.choices, BENCH.room, BENCH.faulted = [], [], Choices(GPU), room, False
        BENCH.cache = ResultCache.of(GPU, folder, version)
        BENCH.tuner = tuner_module.Tuner(BENCH.choices, torch.device("cpu"), BENCH.cache, 8000, seconds)

        def ask():
            ways = [BENCH.choices.of(operation, tokens) for tokens in (3, 100)]
            for way, tokens in zip(ways, (3, 100), strict=True) if operation.stage else ():
                operation.run(way, operation.operands(Case(tokens), None))
            return ways

        BENCH.tuner.tune(ask)
        return ask()

    return run


def test_each_band_gets_its_fastest_candidate_timed_on_several_sets_of_operands(start):
    def times(way, case):
        return {"default": 10, "library": 5 + case.tokens / 8, "ours": case.tokens}[way]

    assert start(Double(("default", "library", "ours")), times) == ["ours", "library"]
    assert winners(BENCH.tuner.results) == "doubling: 1 ours + 1 library"
    assert {len({inputs.data_ptr() for *_, inputs in graph}) for graph in BENCH.graphs} == {3}
    assert [timing.microseconds for timing in BENCH.tuner.results[0].timings] == [[10], [5.5], [4]]


@pytest.mark.parametrize("bad", ["wrong", "lazy", "whole tiles", "uncompilable"])
def test_a_bad_candidate_is_logged_and_dropped_however_fast_it_is(start, caplog, bad):
    assert start(Double((bad, "library", "ours")), {"library": 3, "ours": 2}) == ["ours", "ours"]
    assert f"The candidate {bad} is dropped" in caplog.text


def test_a_long_context_counts_as_much_as_a_short_one(start):
    table = {"short": {600: 10, 8000: 400}, "long": {600: 30, 8000: 100}, "even": {600: 12, 8000: 120}}
    operation = Double(tuple(table), (600, 32000))
    assert start(operation, lambda way, case: table[way][case.context]) == ["even", "even"]


def test_a_case_that_does_not_fit_in_memory_is_left_out(start):
    assert start(Double(("default", "ours"), (600, 8000)), {"default": 2}, room=1000) == ["ours", "ours"]
    assert start(Double(("default", "ours"), (8000,)), {"default": 2}, room=1000) == ["default", "default"]


def test_a_layer_is_timed_with_its_parts_tuned_and_a_later_start_finds_them_all(start):
    times = {"plain a": 5, "plain b": 4, "fused a": 9, "fused b": 3}
    for _ in range(2):
        assert start(Layer(("plain", "fused")), times) == ["fused", "fused"]
        assert BENCH.runs[-1][0] == "fused b"
    assert not BENCH.graphs


def test_without_time_the_default_still_meets_the_library_and_a_longer_limit_tries_the_rest(start):
    operation, times = Double(("default", "library", "ours")), {"default": 3, "library": 2}
    assert start(operation, times, seconds=0) == ["library", "library"]
    assert start(operation, times, seconds=0) == ["library", "library"] and not BENCH.graphs
    assert start(operation, times, seconds=60) == ["ours", "ours"]
    assert start(Double(("wrong", "uncompilable", "ours")), times, seconds=0) == ["ours", "ours"]


def test_a_later_start_repeats_the_choices_until_a_version_or_a_candidate_changes(start):
    operation = Double(("default", "ours"))
    assert start(operation, {"default": 2}) == ["ours", "ours"]
    assert start(operation, {"ours": 2}) == ["ours", "ours"] and not BENCH.runs
    assert start(operation, {"ours": 2}, version="3.8.0") == ["default", "default"]
    assert start(Double(("default", "library", "ours")), {"default": 2, "ours": 2}) == ["library", "library"]
    assert start(operation, {"ours": 2}) == ["ours", "ours"]


def with_timings(change):
    def damage(text):
        entries = json.loads(text)
        return json.dumps(
            {key: entry | {"timings": change(entry["timings"])} for key, entry in entries.items()}
        )

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "\udcff" * 100,
        lambda text: "[" * 100_000,
        lambda text: '{"a": 1}',
        with_timings(lambda timings: []),
        with_timings(lambda timings: [*timings, {"candidate": "gone", "microseconds": [0.1]}]),
        with_timings(lambda timings: [timing | {"microseconds": [0]} for timing in timings]),
        with_timings(lambda timings: [timing | {"candidate": ""} for timing in timings]),
    ],
)
def test_a_damaged_cache_is_rebuilt(start, damage):
    operation = Double(("default", "ours"))
    start(operation, {"ours": 2})
    BENCH.cache.path.write_text(damage(BENCH.cache.path.read_text()), errors="surrogateescape")
    assert start(operation, {"default": 2}) == ["ours", "ours"]
    assert start(operation, {"ours": 2}) == ["ours", "ours"]


def test_a_cache_that_cannot_be_written_costs_only_time(start, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert start(Double(("default", "ours")), {"default": 2}, folder=tmp_path / "file") == ["ours", "ours"]
    assert "cannot be written" in caplog.text


def test_a_fault_of_the_gpu_names_the_candidate(start):
    with pytest.raises(KernelFailure, match="faulted while faulting was tried"):
        start(Double(("default", "faulting")), {})
