"""The tables. Intervals are 95% bootstrap intervals over documents, since the fields of one are not independent."""

from collections import defaultdict

import numpy as np

GSM8K, ALL_DOCUMENTS = "gsm8k", "all documents"
_RESAMPLES = 10_000
_PAIRS = [
    ("hidden", "shown"),
    ("shown", "default"),
    ("hidden", "default"),
    ("default", "early-exit"),
    ("hidden", "hidden-early-exit"),
    ("default", "system"),
]


def report(rows):
    groups = defaultdict(dict)
    for row in rows:
        for task in {row["task"], GSM8K if row["task"] == GSM8K else ALL_DOCUMENTS}:
            groups[task, row["setting"]][row["task"], row["index"]] = row
    print(
        "| Task | Setting | Items | Right fields | Tokens | Seconds | Thought again | Listed | Listed, all right |"
    )
    print("|---" * 9 + "|")
    for (task, setting), group in sorted(groups.items()):
        own = list(group.values())
        listed, right = [row for row in own if row["overruled"]], [row for row in own if not row["wrong"]]
        cells = (
            _interval([_share(row) for row in own], "{:.0%}"),
            f"{np.mean([row['tokens'] for row in own]):.0f}",
            f"{np.mean([row['seconds'] for row in own]):.1f}",
            sum(bool(row["second_thoughts"]) for row in own),
            len(listed),
            f"{sum(not row['wrong'] for row in listed)} of {len(right)}",
        )
        print("|", " | ".join(map(str, (task, setting, len(own), *cells))), "|")
    for task in (ALL_DOCUMENTS, GSM8K):
        _count_false_alarms(task, groups.get((task, "shown"), {}), groups.get((task, "default"), {}))
        for before, after in _PAIRS:
            _compare(
                f"{task}, {before} to {after}", groups.get((task, before), {}), groups.get((task, after), {})
            )


def _count_false_alarms(task, shown, default):
    """With the same seed, the reply under `shown` is the first answer of the reply under `default`."""
    if right := [key for key in shown.keys() & default.keys() if not shown[key]["wrong"]]:
        alarms = sum(bool(default[key]["second_thoughts"]) for key in right)
        print(f"{task}: second thoughts started on {alarms} of {len(right)} answers that were already right")


def _compare(title, before, after):
    if shared := sorted(before.keys() & after.keys()):
        gains = [_share(after[key]) - _share(before[key]) for key in shared]
        ratios = (
            sum(after[key][cost] for key in shared) / sum(before[key][cost] for key in shared)
            for cost in ("tokens", "seconds")
        )
        print(
            f"{title}, {len(shared)} items: {_interval(gains, '{:+.0%}')};",
            f"{sum(gain > 0 for gain in gains)} better, {sum(gain < 0 for gain in gains)} worse;",
            "tokens x{:.2f}, seconds x{:.2f}".format(*ratios),
        )


def _share(row):
    return 1 - len(row["wrong"]) / row["fields"]


def _interval(values, form):
    means = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))).mean(1)
    return "{} ({} to {})".format(*map(form.format, (np.mean(values), *np.percentile(means, (2.5, 97.5)))))
