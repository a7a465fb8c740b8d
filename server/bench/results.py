"""A benchmark's figures: how they follow from its requests, and how they are saved, tabled and drawn."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load(cls, path: Path) -> Result:
        try:
            saved = json.loads(path.read_bytes())
            levels = [Level(**level) for level in saved["levels"]]
            result = cls(str(saved["label"]), saved["model"], saved["workload"], levels)
            table([result])  # Fails on a figure that is not a number.
        except (ValueError, LookupError, TypeError):
            raise BenchError(f"{path} is not a result that `thinkgate bench --output` saved.") from None
        return result


_HEADINGS = (
    *("run", "clients", "tokens/s", "requests/s", "first token ms", "(p99)"),
    *("ms a token", "(p99)", "valid", "errors"),
)


def table(results: Sequence[Result]) -> str:
    rows = [_HEADINGS, *(_cells(result.label, level) for result in results for level in result.levels)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    if any(level.tokens_estimated for result in results for level in result.levels):
        lines.append("~ The server sent no usage, so its chunks were counted as tokens.")
    return "\n".join(lines)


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
    from matplotlib.figure import Figure  # An optional dependency.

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
    labels = [result.label.replace("$", r"\$") for result in results]  # Not mathematics.
    figure.legend(figure.axes[0].lines, labels, loc="outside upper center", ncols=4)
    figure.savefig(path)
