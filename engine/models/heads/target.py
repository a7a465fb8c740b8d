"""What a head needs from its target, beyond what the engine does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from thinkgate.engine.modeling.base import Model


@runtime_checkable
class Target(Model, Protocol):
    config: Any
    """transformers' config of the text model."""

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] to [tokens, hidden]."""

    def set_aux_hidden_state_layers(self, layers: Sequence[int]) -> None:
        """Have `forward` return, after the final state, the residual stream that enters each of these.

        The final norm counts as one more layer. `logits` goes on reading the final state alone.
        """
