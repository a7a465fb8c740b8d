"""A sequence's uncommitted tokens: the drafts that the target is about to verify, and the mask before each.

Draft index 0 follows the last committed token. The gate has been pushed exactly `draft_ids`, and is rolled back
to those that the target agrees with. An exception from the gate is kept here, to fail this request alone.
Only this class's methods write its fields.
"""

from __future__ import annotations

from thinkgate.engine.execution.buffers import NO_MASK, MaskTable
from thinkgate.engine.protocol import Origin
from thinkgate.grammar.gate import Gate
from thinkgate.reasoning.tracker import TokenState


class DraftWindow:
    __slots__ = (
        "_gate",
        "draft_ids",
        "error",
        "input_ids",
        "is_open",
        "mask_indices",
        "num_requested",
        "origins",
        "size",
    )

    def __init__(self, gate: Gate, error: Exception | None = None) -> None:
        self._gate = gate
        self.draft_ids: list[int] = []
        """The drafts that the gate has taken, as they were sampled."""
        self.input_ids: list[int] = []
        """The same as a model is fed them. The gate may have turned an end of turn into the end marker."""
        self.origins: list[Origin] = []
        self.size = 0
        """Those, and the `pending` tokens after them."""
        self.mask_indices: list[int] = []
        """Into the mask table, for each draft index at which the target can sample."""
        self.is_open = True
        """False once nothing more can be pushed."""
        self.num_requested = 0
        """The draft length that the drafter gave it. Forced tokens and a lookup may come on top."""
        self.error = error

    @property
    def pending(self) -> range:
        """The draft indices of samples that are fed from the device, because the gate has not taken them."""
        return range(len(self.input_ids), self.size)

    @property
    def num_drafts(self) -> int:
        return self.size if self.num_requested else len(self.draft_ids)

    def request(self, draft_length: int) -> None:
        self.num_requested = draft_length

    def add_pending(self) -> None:
        """The next token is being sampled on the device."""
        self.size += 1

    def fill_next_mask(self, masks: MaskTable) -> bool:
        """Fill the mask that follows the drafts, once. False if nothing can be sampled there."""
        if self.is_open and len(self.mask_indices) == len(self.draft_ids):
            gate = self._gate
            try:
                if not gate.ready:
                    self.is_open = False
                elif gate.needs_mask:
                    mask_index, bitmask = masks.allocate()
                    gate.fill_mask(bitmask)
                    self.mask_indices.append(mask_index)
                else:
                    self.mask_indices.append(NO_MASK)
            except Exception as error:
                self._fail(error)
        return self.is_open

    def allows(self, token: int, masks: MaskTable) -> bool:
        """Whether `token` could be the next draft."""
        return self.fill_next_mask(masks) and masks.allows(self.mask_indices[-1], token)

    def push(self, token: int, origin: Origin, masks: MaskTable) -> bool:
        """Offer the next draft. One that the gate forbids is an ordinary rejection, and closes the window."""
        try:
            index = len(self.draft_ids)
            has_mask = index < len(self.mask_indices) or self.fill_next_mask(masks)
            if self.is_open and has_mask and self._gate.push(token):
                self.draft_ids.append(token)
                self.input_ids.append(self._gate.last.token)
                self.origins.append(origin)
                if index == self.size:
                    self.size += 1
            else:
                self.is_open = False
        except Exception as error:
            self._fail(error)
        return self.is_open

    def push_forced(self, max_size: int, masks: MaskTable) -> None:
        """Add the tokens that the gate forces, until the window has `max_size`."""
        try:
            for token in self._gate.forced_tokens()[: max_size - self.size] if self.is_open else ():
                self.push(token, Origin.FORCED, masks)
        except Exception as error:
            self._fail(error)

    def commit(self, samples: list[int]) -> list[TokenState]:
        """Keep the drafts that equal the target's samples, then its own next token."""
        accepted = 0
        for draft, sampled in zip(self.draft_ids, samples, strict=False):
            if draft != sampled:
                break
            accepted += 1
        del self.origins[accepted:]
        try:
            self._gate.rollback(len(self.draft_ids) - accepted)
            # A gate that is not ready met the answer before its grammar: the token is sampled again later.
            if accepted < len(samples) and not self._gate.push(samples[accepted]) and self._gate.ready:
                raise RuntimeError("the model gave no finite logit to any token that the constraint allows")
            return self._gate.commit()
        except Exception as error:
            self._fail(error)
            return []

    def discard(self) -> None:
        try:
            self._gate.rollback(len(self.draft_ids))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.error, self.is_open = self.error or error, False
