"""The table and the plot."""

import numpy as np

from thinkgate.server.bench.scoring import Accuracy

NO_THINKING, FREE = "No thinking", "Free thinking"
BUDGETS = (192, 384)
_RESAMPLES = 10_000


def report(rows, times, plot_path):
    token_seconds = sum(row["seconds"] for row in times) / sum(row["tokens"] for row in times)
    print(f"{len(rows)} questions, at {token_seconds:.4f} s a token\n")
    print("| | Right | 95% interval | Tokens | Seconds | Seconds a right answer |\n|---|---|---|---|---|---|")
    results = {}
    for name in (NO_THINKING, *(name for name in rows[0] if name.startswith("Budget")), FREE):
        tokens = sum(row[name]["tokens"] for row in rows)
        found = results[name] = Accuracy.of(_right(rows, name).tolist(), tokens, tokens * token_seconds)
        print(
            f"| {name} | {found.share:.0%} | {found.low:.0%} to {found.high:.0%} | {found.tokens_per_answer:.0f} "
            f"| {found.seconds_per_answer:.1f} | {found.seconds_per_right or float('inf'):.0f} |"
        )
    picks = np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, len(rows)))
    print("\nThe message's gain over the bare cut, with a 95% bootstrap interval:")
    for budget in BUDGETS:
        gains = _right(rows, f"Budget {budget}, message") - _right(rows, f"Budget {budget}, bare cut")
        low, high = np.percentile(gains[picks].mean(1), (2.5, 97.5))
        print(f"At {budget}: {gains.mean():+.0%} ({low:+.0%} to {high:+.0%})")
    _plot(results, plot_path)


def _right(rows, name):
    return np.array([row[name]["right"] for row in rows], int)


def _plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, label in zip(
        panels, ("tokens_per_answer", "seconds_per_answer"), ("tokens", "seconds"), strict=True
    ):
        for name, found in results.items():
            errors = [[100 * (found.share - found.low)], [100 * (found.high - found.share)]]
            marker = "x" if "bare" in name else "o"
            axes.errorbar(getattr(found, key), 100 * found.share, errors, fmt=marker, capsize=3, label=name)
        axes.set(xlabel=f"{label} for an answer", ylim=(0, 100), xlim=0)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("right answers, %")
    panels[1].legend(frameon=False, loc="lower right", fontsize="small")
    figure.savefig(path, dpi=120)
