"""The tokens that a head can propose, where those are fewer than the target's."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from thinkgate.engine.config import StartupError
from thinkgate.engine.modeling.weights import Weights


class DraftVocabulary:
    def __init__(
        self, weights: Weights, size: int, target_size: int, misfit: Callable[[str], StartupError]
    ) -> None:
        """Unless the sizes are equal, the tensor `d2t` holds each token's offset to the target's id."""
        self._target_size = target_size
        self._ids: Tensor | None = None
        if size != target_size:
            offsets = weights.files.read("d2t", [size])
            ids = torch.arange(size) + offsets
            if ids.is_floating_point() or not 0 <= int(ids.min()) <= int(ids.max()) < target_size:
                raise misfit(f"its d2t does not lead to ids among the target's {target_size} tokens")
            self._ids = ids.to(weights.options.device)

    def widen(self, logits: Tensor) -> Tensor:
        """[rows, size] to [rows, the target's size], with -inf for a token that the head cannot propose."""
        if self._ids is None:
            return logits
        return logits.new_full((len(logits), self._target_size), -torch.inf).index_copy_(1, self._ids, logits)
