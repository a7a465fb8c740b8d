"""A sequence's uncommitted tokens: the drafts that the target is about to check, and the mask at each place.

Place 0 follows the last committed token. The gate has been pushed exactly `drafts`, and is rolled back to
those that the target agrees with. An exception from the gate is kept here, to fail this request alone.
"""

from __future__ import annotations

from thinkgate.engine.execution.buffers import NO_MASK, MaskTable
from thinkgate.engine.protocol import Origin
from thinkgate.grammar.gate import Gate
from thinkgate.reasoning.tracker import TokenState


class DraftWindow:
    __slots__ = ("asked", "drafts", "error", "fed", "gate", "masks", "open", "origins")

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.fed: list[int] = []
        """What the target is fed after the committed tokens: ids, or references while still on the device."""
        self.drafts: list[int] = []
        """The first of those, as drawn, that the gate has taken."""
        self.origins: list[Origin] = []
        self.masks: list[int] = []
        """The mask table's line for each place that can be sampled."""
        self.open = True
        """False once nothing more can be pushed."""
        self.asked = 0
        """The draft length that was chosen for it."""
        self.error: Exception | None = None

    def prepare(self, table: MaskTable) -> bool:
        """Fill the mask of the place after the drafts, once. False if nothing can be sampled there."""
        if self.open and len(self.masks) == len(self.drafts):
            gate = self.gate
            try:
                if not gate.ready:
                    self.open = False
                elif gate.needs_mask:
                    line, row = table.take()
                    gate.fill_mask(row)
                    self.masks.append(line)
                else:
                    self.masks.append(NO_MASK)
            except Exception as error:
                self._fail(error)
        return self.open

    def push(self, token: int, origin: Origin, table: MaskTable) -> bool:
        """Offer the next draft. One that the gate forbids is an ordinary rejection, and closes the window."""
        try:
            place = len(self.drafts)
            if self.open and (place < len(self.masks) or self.prepare(table)) and self.gate.push(token):
                self.fed[place : place + 1] = (self.gate.last.token,)
                self.drafts.append(token)
                self.origins.append(origin)
            else:
                self.open = False
        except Exception as error:
            self._fail(error)
        return self.open

    def push_forced(self, max_drafts: int, table: MaskTable) -> int:
        """Add up to `max_drafts` tokens that the gate forces, and say how many."""
        before = len(self.drafts)
        try:
            for token in self.gate.forced_tokens()[:max_drafts] if self.open else ():
                self.push(token, Origin.FORCED, table)
        except Exception as error:
            self._fail(error)
        return len(self.drafts) - before

    def commit(self, samples: list[int]) -> list[TokenState]:
        """Keep the drafts that equal the target's samples, then its own next token. One step for each."""
        accepted = 0
        for draft, sampled in zip(self.drafts, samples, strict=False):
            if draft != sampled:
                break
            accepted += 1
        del self.origins[accepted:]
        try:
            self.gate.rollback(len(self.drafts) - accepted)
            # A gate that is not ready met the answer before its grammar: the token is drawn again later.
            if accepted < len(samples) and not self.gate.push(samples[accepted]) and self.gate.ready:
                raise RuntimeError("the model gave no finite logit to any token that the constraint allows")
            return self.gate.commit()
        except Exception as error:
            self._fail(error)
            return []

    def discard(self) -> None:
        try:
            self.gate.rollback(len(self.drafts))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.error, self.open = self.error or error, False
