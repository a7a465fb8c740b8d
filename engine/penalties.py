"""Repetition, presence and frequency penalties, and logit biases.

At each place of a window they count the drafts before it, so a token is penalized as it would be with none.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from engine.sequence import Sequence
from engine.transfer import to_device

# A count's lowest bit says that the token is in the prompt, which only the repetition penalty sees.
_IN_PROMPT, _IN_REPLY = 1, 2


class Penalties:
    def __init__(self, seats: int, width: int, device: torch.device) -> None:
        self._device = device
        self._counts = torch.empty((seats, width), dtype=torch.int32, device=device)
        self._counted: dict[int, tuple[object, int]] = {}
        """By seat: whose tokens the line holds, and how many."""

    def apply(self, logits: Tensor, rows: list[tuple[Sequence, int]]) -> Tensor:
        """[samples, vocabulary] to an adjusted copy. `rows` has each sample's sequence and place."""
        if not any(sequence.adjusted for sequence, _ in rows):
            return logits
        logits = logits.to(torch.float32, copy=True)
        if penalized := {n: row for n, row in enumerate(rows) if row[0].penalized}:
            lines = to_device(list(penalized), np.int64, self._device)
            logits.index_copy_(0, lines, self._penalize(logits[lines], list(penalized.values())))
        if biases := [
            (n, token, bias) for n, (sequence, _) in enumerate(rows) for token, bias in sequence.bias
        ]:
            self._add(logits, biases)
        return logits

    def _penalize(self, logits: Tensor, rows: list[tuple[Sequence, int]]) -> Tensor:
        self._count(list(dict.fromkeys(sequence for sequence, _ in rows)))
        counts = self._counts[to_device([sequence.seat for sequence, _ in rows], np.int64, self._device)]
        drafts = [
            (n, t, _IN_REPLY) for n, (s, place) in enumerate(rows) for t in s.window.fed[:place] if t >= 0
        ]
        self._add(counts, drafts)
        options = [sequence.request.sampling for sequence, _ in rows]
        weights = [(o.repetition_penalty, o.presence_penalty, o.frequency_penalty) for o in options]
        repetition, presence, frequency = to_device(weights, np.float32, self._device).T[:, :, None]
        logits = torch.where(
            counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits
        )
        in_reply = counts >> 1
        return logits - frequency * in_reply - presence * (in_reply > 0)

    def _count(self, sequences: list[Sequence]) -> None:
        """Bring each one's line up to its committed tokens."""
        fresh: list[tuple[int, int, float]] = []
        for sequence in sequences:
            seat, owner, prompt = (
                sequence.seat,
                (sequence.request.id, sequence.attempt),
                sequence.request.prompt,
            )
            previous, counted = self._counted.get(seat, (None, 0))
            if previous != owner:
                self._counts[seat].zero_().index_fill_(
                    0, to_device(prompt, np.int64, self._device), _IN_PROMPT
                )
                counted = len(prompt)
            fresh += [(seat, token, _IN_REPLY) for token in sequence.tokens[counted:]]
            self._counted[seat] = (owner, len(sequence.tokens))
        self._add(self._counts, fresh)

    def _add(self, table: Tensor, entries: list[tuple[int, int, float]] | list[tuple[int, int, int]]) -> None:
        """`table` is [lines, vocabulary]; an entry is (line, token, amount)."""
        if entries:
            cells = to_device(
                [line * table.shape[1] + token for line, token, _ in entries], np.int64, self._device
            )
            amounts = to_device([amount for _, _, amount in entries], np.float32, self._device)
            table.view(-1).index_add_(0, cells, amounts.to(table.dtype))
