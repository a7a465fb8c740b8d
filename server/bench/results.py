"""A benchmark's figures: how they follow from its requests, and how they are saved, tabled and drawn."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from thinkgate.server.bench.scoring import Accuracy


class BenchError(Exception):
    """Nothing can be measured. The message says why, in one sentence."""


@dataclass(frozen=True)
class Sample:
    """One request. Times are seconds since it was sent."""

    first_token: float = 0.0
    total: float = 0.0
    tokens: int = 0
    estimated: bool = False
    """The server sent no usage, so `tokens` counts chunks."""
    valid: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Level:
    """The figures at one number of clients. A time is None where no request has one."""

    clients: int
    requests: int
    errors: int
    valid_share: float
    tokens_per_s: float
    requests_per_s: float
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None
    tpot_p99_ms: float | None
    tokens_estimated: bool
    first_error: str | None
    accuracy: Accuracy | None = None
    """Only where the prompts came with expected answers."""
    fields: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each field of the expected objects, by its path: how many `answers` had it, and how many were `right`."""

    @classmethod
    def of(cls, clients: int, samples: Sequence[Sample], seconds: float) -> Level:
        answered = [sample for sample in samples if sample.error is None]
        first = [sample.first_token for sample in answered]
        later = [(s.total - s.first_token) / (s.tokens - 1) for s in answered if s.tokens > 1]
        return cls(
            clients=clients,
            requests=len(samples),
            errors=len(samples) - len(answered),
            valid_share=sum(sample.valid for sample in samples) / len(samples),
            tokens_per_s=round(sum(sample.tokens for sample in answered) / seconds, 2),
            requests_per_s=round(len(answered) / seconds, 3),
            ttft_p50_ms=_percentile_ms(first, 50),
            ttft_p99_ms=_percentile_ms(first, 99),
            tpot_p50_ms=_percentile_ms(later, 50),
            tpot_p99_ms=_percentile_ms(later, 99),
            tokens_estimated=any(sample.estimated for sample in answered),
            first_error=next((sample.error for sample in samples if sample.error), None),
        )


def _percentile_ms(seconds: list[float], percent: int) -> float | None:
    return round(1e3 * sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1], 3) if seconds else None


@dataclass(frozen=True)
class Result:
    label: str
    model: str
    workload: dict[str, Any]
    levels: list[Level]
    answers: list[dict[str, Any]] = field(default_factory=list)
    """Each scored answer, for a closer look."""

    def to_json(self) -> dict[str, Any]:
        saved = asdict(self)
        for record in (saved, *saved["levels"]):
            for key in ("answers", "accuracy", "fields"):
                if key in record and not record[key]:
                    del record[key]
        return saved

    @classmethod
    def load(cls, path: Path) -> Result:
        try:
            saved = json.loads(path.read_bytes())
            levels = [_level(**level) for level in saved["levels"]]
            result = cls(
                str(saved["label"]), saved["model"], saved["workload"], levels, saved.get("answers", [])
            )
            table([result])  # Fails on a figure that is not a number.
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
            raise BenchError(f"{path} is not a result that `thinkgate bench --output` saved.") from None
        return result


def _level(accuracy: dict[str, Any] | None = None, **figures: Any) -> Level:
    return Level(**figures, accuracy=Accuracy(**accuracy) if accuracy else None)


def _scored(results: Sequence[Result]) -> list[tuple[str, int, Accuracy]]:
    return [(r.label, level.clients, level.accuracy) for r in results for level in r.levels if level.accuracy]


_ACCURACY_HEADINGS = (
    *("run", "clients", "right", "share", "95% interval"),
    *("tokens an answer", "s an answer", "s a right answer"),
)
_FIELD_HEADINGS = ("run", "clients", "field", "right", "share")
_HEADINGS = (
    *("run", "clients", "tokens/s", "requests/s", "first token ms", "(p99)"),
    *("ms a token", "(p99)", "valid", "errors"),
)


def table(results: Sequence[Result]) -> str:
    lines = _aligned(
        [_HEADINGS, *(_cells(result.label, level) for result in results for level in result.levels)]
    )
    if scored := _scored(results):
        lines += ["", *_aligned([_ACCURACY_HEADINGS, *(_accuracy_cells(*row) for row in scored)])]
    if rows := [
        row for result in results for level in result.levels for row in _field_rows(result.label, level)
    ]:
        lines += ["", *_aligned([_FIELD_HEADINGS, *rows])]
    if any(level.tokens_estimated for result in results for level in result.levels):
        lines.append("~ The server sent no usage, so its chunks were counted as tokens.")
    return "\n".join(lines)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _accuracy_cells(label: str, clients: int, accuracy: Accuracy) -> tuple[str, ...]:
    return (
        label,
        f"{clients:d}",
        f"{accuracy.right:d}/{accuracy.answers:d}",
        f"{accuracy.share:.1%}",
        f"{accuracy.low:.1%} to {accuracy.high:.1%}",
        f"{accuracy.tokens_per_answer:.0f}",
        f"{accuracy.seconds_per_answer:.2f}",
        "-" if accuracy.seconds_per_right is None else f"{accuracy.seconds_per_right:.2f}",
    )


def _field_rows(label: str, level: Level) -> list[tuple[str, ...]]:
    counts = [(path, count["right"], count["answers"]) for path, count in level.fields.items()]
    if counts:
        counts.append(("(all fields)", sum(row[1] for row in counts), sum(row[2] for row in counts)))
    return [
        (label, f"{level.clients:d}", repr(path)[1:-1], f"{right:d}/{answers:d}", f"{right / answers:.1%}")
        for path, right, answers in counts
    ]


def _cells(label: str, level: Level) -> tuple[str, ...]:
    times = (level.ttft_p50_ms, level.ttft_p99_ms, level.tpot_p50_ms, level.tpot_p99_ms)
    return (
        label,
        f"{level.clients:d}",
        f"{'~' * level.tokens_estimated}{level.tokens_per_s:.1f}",
        f"{level.requests_per_s:.2f}",
        *("-" if time is None else f"{time:.2f}" for time in times),
        f"{round(level.valid_share * level.requests)}/{level.requests}",
        f"{level.errors:d}",
    )


_PANELS = {
    "tokens_per_s": "Tokens a second",
    "ttft_p50_ms": "Time to first token, median (ms)",
    "tpot_p50_ms": "Time per token, median (ms)",
    "valid_share": "Share of valid answers",
}


def plot(results: Sequence[Result], path: Path) -> None:
    """Accuracy against its cost if every result has one, and otherwise speed against clients."""
    if all(level.accuracy for result in results for level in result.levels):
        rows = _scored(results)
        several = len({clients for _, clients, _ in rows}) > 1
        plot_accuracy([(f"{label}, {n} clients" if several else label, a) for label, n, a in rows], path)
    else:
        _plot_speed(results, path)


def plot_accuracy(runs: Sequence[tuple[str, Accuracy]], path: Path) -> None:
    from matplotlib.figure import Figure  # An optional dependency.

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    costs = {"tokens_per_answer": "Tokens an answer", "seconds_per_answer": "Seconds an answer"}
    for axes, (cost, title) in zip(figure.subplots(1, 2, sharey=True), costs.items(), strict=True):
        for _, run in runs:
            below, above = max(run.share - run.low, 0), max(run.high - run.share, 0)
            axes.errorbar(getattr(run, cost), run.share, [[below], [above]], fmt="o", capsize=3)
        axes.set(xlabel=title, xlim=(0, None), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Share of right answers, with its 95% interval")
    _save(figure, figure.axes[0].containers, [label for label, _ in runs], path)


def _plot_speed(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    ticks = sorted({level.clients for result in results for level in result.levels})
    for axes, (figure_name, title) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for result in results:
            levels = sorted(result.levels, key=lambda level: level.clients)
            axes.plot([level.clients for level in levels], [getattr(v, figure_name) for v in levels], "o-")
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set(title=title, xlabel="Clients", ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.grid(alpha=0.3)
    _save(figure, figure.axes[0].lines, [result.label for result in results], path)


def _save(figure: Any, handles: Sequence[Any], labels: Sequence[str], path: Path) -> None:
    escaped = [label.replace("$", r"\$") for label in labels]  # Not mathematics.
    figure.legend(handles, escaped, loc="outside upper center", ncols=4)
    figure.savefig(path)
