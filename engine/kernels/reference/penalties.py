"""Penalties and logit biases in torch. This defines what the C and Triton samplers apply as they read."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

IN_PROMPT, IN_REPLY = 1, 2
"""A count's lowest bit says that the token is in the prompt, which only the repetition penalty sees."""


@dataclass(frozen=True)
class PenaltyMetadata:
    table_indices: Tensor
    """[rows] int32: each row's index in `counts` and `biases`, or -1 to leave its logits alone."""
    drafts: Tensor
    """[max drafts, rows] int32: tokens to count beside those in `counts`. Negative ones are not counted."""
    repetition: Tensor
    """[rows] float32, as are the next two."""
    presence: Tensor
    frequency: Tensor
    counts: Tensor
    """[requests, vocabulary] int16."""
    biases: Tensor
    """[requests, vocabulary] float32."""
    raw_indices: Tensor
    """[rows] int32: where in `raw` to save the row's logits as they came, or -1."""
    raw: Tensor
    """[some rows, vocabulary] float32."""


def apply_penalties(logits: Tensor, rows: PenaltyMetadata) -> Tensor:
    """[rows, any size] to [rows, vocabulary] in float32. A draft's vocabulary may be padded differently."""
    missing = rows.counts.shape[1] - logits.shape[1]
    logits = functional.pad(logits.float(), (0, missing), value=-torch.inf) if missing else logits.float()
    table_indices, raw_indices = rows.table_indices.tolist(), rows.raw_indices.tolist()
    for row, index in enumerate(raw_indices):
        if index >= 0:
            rows.raw[index] = logits[row]
    result = logits.clone() if max(table_indices) >= 0 else logits
    for row, index in enumerate(table_indices):
        if index >= 0:
            result[row] = _penalized(logits[row], rows, row, index)
    return result


def _penalized(logits: Tensor, rows: PenaltyMetadata, row: int, index: int) -> Tensor:
    counts, repetition = rows.counts[index].int(), rows.repetition[row]
    for token in rows.drafts[:, row].tolist():
        if token >= 0:
            counts[token] += IN_REPLY
    logits = torch.where(
        counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits
    )
    in_reply = counts // IN_REPLY
    return logits - rows.frequency[row] * in_reply - rows.presence[row] * (in_reply > 0) + rows.biases[index]
