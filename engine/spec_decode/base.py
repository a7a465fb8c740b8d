"""What start-up and the step need from a drafter. A new one is a subclass, and a row in `methods.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.model_worker import ModelWorker
from thinkgate.engine.modeling.base import LoadOptions, Model
from thinkgate.engine.protocol import Origin
from thinkgate.engine.spec_decode.policy import DraftPolicy

MAX_FORCED_TOKENS = 8
"""How far forced tokens may take a window past the draft length."""
SMALL_BATCH = 16
"""Up to so many sequences get forced tokens, lookups and a length of their own. For more, the host has no time."""


class TargetOutput(NamedTuple):
    """One sequence's part of the target's forward pass."""

    sequence: Sequence
    start: int
    """The position of its first token."""
    num_tokens: int
    hidden_index: int
    """Where it starts in the target's hidden states."""
    num_samples: int
    """They are in the sample table, and not yet on the host."""


@dataclass(frozen=True)
class DraftSource:
    """What a drafter's model is made from, before any weights are loaded."""

    config: EngineConfig
    speculative: SpeculativeConfig
    target: Checkpoint
    options: LoadOptions
    """The target's."""


@dataclass(frozen=True)
class DraftLoader:
    """How to load a drafter's model, and what memory to expect."""

    load: Callable[[Model], Model]
    """Takes the loaded target."""
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0


@dataclass(frozen=True)
class DraftContext:
    config: SpeculativeConfig
    buffers: DeviceBuffers
    scheduler: Scheduler
    target: ModelRunner
    worker: ModelWorker
    """The runner and the sampler of the drafter's model, or the target's if it has none."""
    policy: DraftPolicy


class Drafter:
    """On its own, the drafter that guesses nothing. One with no model overrides only `guess`."""

    def __init__(self, context: DraftContext) -> None:
        self._config = context.config
        self._buffers = context.buffers
        self._policy = context.policy

    @classmethod
    def prepare(cls, source: DraftSource) -> DraftLoader | None:
        """Find its model, if it has one. Raises StartupError for what can be refused before the long load."""
        return None

    @classmethod
    def example_state(cls, model: Model, target: ModelRunner) -> Tensor | None:
        """[1, state size], if its model reads the target's hidden states."""
        return None

    @classmethod
    def max_rated(cls, config: SpeculativeConfig) -> int:
        """Up to how many samples at once its sampler should report its confidence in."""
        return 0

    @classmethod
    def equip(
        cls, config: SpeculativeConfig, worker: ModelWorker, target: ModelRunner, buffers: DeviceBuffers
    ) -> ModelWorker:
        """Its model's worker, with any launches of its own that start-up must warm up and capture."""
        return worker

    def catch_up(self, outputs: list[TargetOutput], draft_length: int) -> bool:
        """Launch what can be done before the samples are known. False if a backlog made it cost more."""
        return True

    def observe(self, committed: dict[Sequence, int]) -> None:
        """These sequences have just committed so many tokens each. A lookup may draft for some of them."""

    def guess(self, sequence: Sequence, count: int) -> list[int]:
        """Up to `count` tokens to follow `sequence.tokens` and `sequence.window.input_ids`. Any will do."""
        return []

    def propose(self, committed: dict[Sequence, int], draft_length: int) -> None:
        """Fill the windows of these sequences, which have just committed so many tokens each.

        Each gets up to `draft_length` guesses, and before and after those the tokens that its grammar forces.
        """
        masks = self._buffers.masks
        forcing = self._config.forced_tokens and len(committed) <= SMALL_BATCH
        for sequence in committed:
            window, max_size = sequence.window, self._max_size(sequence)
            window.request(draft_length)
            if forcing:
                window.push_forced(max_size, masks)
            for token in self.guess(sequence, min(draft_length, max_size - window.size)):
                if not window.push(token, Origin.DRAFTED, masks):
                    break
            if forcing:
                window.push_forced(max_size, masks)

    def collect(self) -> None:
        """Wait for drafts that are still on the device, and push them into their windows."""

    def chance(self, sequence: Sequence) -> float:
        """That all of its window is accepted."""
        return self._policy.reach(sequence.window.num_requested)

    def release(self, req_index: int) -> None:
        """Forget the sequence that had this index."""

    def _max_size(self, sequence: Sequence) -> int:
        return min(self._buffers.limits.max_drafts, sequence.max_drafts)
