"""The table and the plot."""

import numpy as np

from thinkgate.reasoning.early_exit import MAX_DOUBT
from thinkgate.server.bench.scoring import Accuracy

NO_THINKING, FREE, EARLY_EXIT = "No thinking", "Free thinking", "Early exit"
BUDGETS = (192, 384)
_RESAMPLES = 10_000


def report(noted, times, plot_path):
    rows = _exiting(noted, MAX_DOUBT)
    token_seconds, trial_seconds = _costs(times)
    print(
        f"{len(rows)} questions; {token_seconds:.4f} s a token, and {trial_seconds:.4f} s for one of a dropped trial"
    )
    by_line = {row["line"]: row for row in rows}
    same = [
        all(by_line[row["line"]][name][key] == row[name][key] for key in ("answer", "tokens", "trial_tokens"))
        for row in times
        for name in (FREE, EARLY_EXIT)
    ]
    print(f"{sum(same)} of {len(same)} timed replies equal those of the batch\n")
    print("| | Right | 95% interval | Tokens | Seconds | Seconds a right answer |\n|---|---|---|---|---|---|")
    results, seconds = {}, {}
    for name in (NO_THINKING, *(name for name in rows[0] if name.startswith("Budget")), EARLY_EXIT, FREE):
        tokens, trials = (np.array([row[name][key] for row in rows]) for key in ("tokens", "trial_tokens"))
        seconds[name] = tokens * token_seconds + trials * trial_seconds
        found = results[name] = Accuracy.of(
            _right(rows, name).tolist(), (tokens + trials).sum(), seconds[name].sum()
        )
        print(
            f"| {name} | {found.share:.0%} | {found.low:.0%} to {found.high:.0%} | {found.tokens_per_answer:.0f} "
            f"| {found.seconds_per_answer:.1f} | {found.seconds_per_right or float('inf'):.1f} |"
        )
    print("\nPaired differences, with 95% bootstrap intervals:")
    picks = np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, len(rows)))
    for new, old in [
        (EARLY_EXIT, FREE),
        *((f"Budget {b}, message", f"Budget {b}, bare cut") for b in BUDGETS),
    ]:
        gains = _right(rows, new) - _right(rows, old)
        print(f"{new} less {old}: {gains.mean():+.0%} {_interval(gains[picks].mean(1))}")
    saved = 1 - seconds[EARLY_EXIT][picks].sum(1) / seconds[FREE][picks].sum(1)
    print(
        f"Time that early exit saves: {1 - seconds[EARLY_EXIT].sum() / seconds[FREE].sum():.0%} {_interval(saved)}"
    )
    print("\n| Doubt allowed | Right | Time saved |\n|---|---|---|")
    for max_doubt in (0.01, 0.02, 0.03, 0.05, 0.1, 0.2):
        exits = [row[EARLY_EXIT] for row in _exiting(noted, max_doubt)]
        total = sum(each["tokens"] * token_seconds + each["trial_tokens"] * trial_seconds for each in exits)
        share = np.mean([each["right"] for each in exits])
        print(f"| {max_doubt} | {share:.0%} | {1 - total / seconds[FREE].sum():.0%} |")
    _plot(results, plot_path)


def _exiting(rows, max_doubt):
    """The rows, had each thought ended at its first trial with so little doubt."""
    return [
        row
        | {
            EARLY_EXIT: next(
                (trial for trial in row["trials"] if trial["doubt"] <= max_doubt), row[EARLY_EXIT]
            )
        }
        for row in rows
    ]


def _right(rows, name):
    return np.array([row[name]["right"] for row in rows], int)


def _interval(samples):
    low, high = np.percentile(samples, (2.5, 97.5))
    return f"({low:+.0%} to {high:+.0%})"


def _costs(times):
    """Seconds for a token that stays, and for one that is dropped, with all that dropping it costs."""

    def total(name, key):
        return sum(row[name][key] for row in times)

    token_seconds = total(FREE, "seconds") / total(FREE, "tokens")
    rest = total(EARLY_EXIT, "seconds") - token_seconds * total(EARLY_EXIT, "tokens")
    return token_seconds, max(rest / max(total(EARLY_EXIT, "trial_tokens"), 1), token_seconds)


def _plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, label in zip(
        panels, ("tokens_per_answer", "seconds_per_answer"), ("tokens, with trials", "seconds"), strict=True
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
