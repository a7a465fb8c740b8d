"""How sure a drafter is of its samples.

Target and drafter share their noise, so a draft is rejected only where their logits differ by more than the
sample's lead over the next token. A sample's confidence is the number of handicaps that it would still win with.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

HANDICAPS = (0.5, 1.5, 3.0)
"""In logits."""


def rate(logits: Tensor, sampled: Tensor, sample: Callable[[Tensor], Tensor]) -> Tensor:
    """[rows, vocabulary] and their samples, [rows], to [rows] uint8. `sample` repeats its noise."""
    columns = sampled.long()[:, None]
    own = logits.gather(1, columns)
    rivals = [sample(logits.scatter(1, columns, own - handicap)) for handicap in HANDICAPS]
    return (torch.stack(rivals) == sampled).sum(0, dtype=torch.uint8)
