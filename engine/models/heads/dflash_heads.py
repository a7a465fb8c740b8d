"""What DFlash 2 and DSpark add to the backbone: mostly, a way for each pick to depend on the token before it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from thinkgate.engine.layers.decoder_layer import Embedding
from thinkgate.engine.layers.linear import Linear, linear
from thinkgate.engine.modeling.base import Batch
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.heads.dflash_config import DFlash2Settings, DFlashSettings, DSparkSettings

Scorer = Callable[[slice, Tensor], Tensor]
"""Some of the rows that it was made for, and the token before each [rows], to their logits [rows, vocabulary]."""


class BlockConvolution:
    """DFlash 2's short causal filters around a sublayer. Each token adjusts their taps, by groups of channels."""

    def __init__(self, weights: Weights, module: str, hidden_size: int, settings: DFlash2Settings) -> None:
        taps, groups = settings.conv_kernel_size, hidden_size // settings.conv_group_size
        self._base = weights.tensor(f"{module}.base_kernel", [2, taps, hidden_size]).view(2, taps, groups, -1)
        self._projection = _linear(weights, f"{module}.kernel_projection", 2 * taps * groups, hidden_size)

    def around(self, sublayer: Callable[[Tensor], Tensor], hidden: Tensor, in_block: Tensor) -> Tensor:
        """`hidden` is [tokens, hidden size], and `in_block` is from `taps_in_block`."""
        adjustments = self._projection(hidden).view(len(hidden), *self._base.shape[:3], 1)
        before, after = ((self._base + adjustments).flatten(3) * in_block[:, None, :, None]).unbind(1)
        return _convolve(sublayer(_convolve(hidden, before)), after)


def taps_in_block(batch: Batch, taps: int) -> Tensor:
    """[tokens, taps]: whether the token so many rows back is of the same request."""
    starts = batch.query_start_loc
    rows = torch.arange(len(batch.tokens), dtype=starts.dtype, device=starts.device)
    firsts = torch.where(starts <= rows[:, None], starts, 0).amax(1)
    return (rows - firsts)[:, None] >= torch.arange(taps, dtype=starts.dtype, device=starts.device)


class CandidateSelector:
    """DFlash 2: keeps a row's best few tokens, and scores each by how well it follows the token before."""

    def __init__(self, weights: Weights, config: DFlashSettings, settings: DFlash2Settings) -> None:
        self._top_k, rank = settings.selector_top_k, settings.selector_rank
        names = (f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor"))
        self._predecessors, self._successors = (
            weights.tensor(name if name in weights else f"{name}.weight", [config.config.vocab_size, rank])
            for name in names
        )
        self._projection = _linear(
            weights, "candidate_selector.hidden_projection", rank, config.config.hidden_size
        )

    def scorer(self, states: Tensor, logits: Tensor) -> Scorer:
        best, candidates = logits.topk(self._top_k, sorted=False)
        successors = self._successors.index_select(0, candidates.flatten()).unflatten(0, candidates.shape)
        successors = successors * self._projection(states)[:, None]

        def score(rows: slice, previous: Tensor) -> Tensor:
            fit = torch.bmm(successors[rows], self._predecessors.index_select(0, previous)[:, :, None])
            return torch.full_like(logits[rows], -torch.inf).scatter_(
                1, candidates[rows], best[rows] + fit[:, :, 0]
            )

        return score


class MarkovHead:
    """DSpark: a low-rank bias on every logit, from the token before."""

    def __init__(self, weights: Weights, config: DFlashSettings, settings: DSparkSettings) -> None:
        rank, hidden_size = settings.markov_rank, config.config.hidden_size
        self.embed = Embedding(weights, "markov_head.markov_w1", config.config.vocab_size, rank)
        self._bias = _linear(weights, "markov_head.markov_w2", config.draft_vocab_size, rank)
        self._gate = (
            _linear(weights, "markov_head.gate_proj", rank, hidden_size + rank) if settings.gated else None
        )

    def scorer(self, states: Tensor, logits: Tensor) -> Scorer:
        def score(rows: slice, previous: Tensor) -> Tensor:
            embedded = self.embed(previous)
            if self._gate:
                embedded = embedded * self._gate(torch.cat([states[rows], embedded], 1)).sigmoid()
            return logits[rows] + self._bias(embedded)

        return score


class ConfidenceHead:
    """DSpark: the chance that a row's pick is accepted, if the picks before it are."""

    def __init__(
        self, weights: Weights, config: DFlashSettings, settings: DSparkSettings, markov: MarkovHead | None
    ) -> None:
        self._markov = markov if settings.confidence_with_markov else None
        inputs = config.config.hidden_size + (settings.markov_rank if self._markov else 0)
        self._projection = _linear(weights, "confidence_head.proj", 1, inputs)

    def __call__(self, states: Tensor, previous: Tensor) -> Tensor:
        """[rows, hidden size] and [rows] to [rows]."""
        features = torch.cat([states, self._markov.embed(previous)], 1) if self._markov else states
        return self._projection(features)[:, 0].sigmoid()


def _convolve(hidden: Tensor, taps: Tensor) -> Tensor:
    """`taps` is [tokens, taps, hidden size]. Tap t weighs the token t rows back."""
    mixed = hidden * taps[:, 0]
    for tap in range(1, taps.shape[1]):
        mixed[tap:].addcmul_(hidden[:-tap], taps[tap:, tap])
    return mixed


def _linear(weights: Weights, module: str, outputs: int, inputs: int) -> Linear:
    """These are small, so they are never rounded."""
    return linear([weights.matrix(module, [outputs, inputs])], replace(weights.options, quantization=None))
