"""What start-up and the step need from a drafter. A new one is a subclass, and a row in `methods.py`.

A drafter reads the rows and returns candidates with their chances. It writes nothing but its own state and the draft
table. Any tokens will do, since a wrong draft costs only time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.sample_inputs import SampleInputs
from thinkgate.engine.execution.warm_up import Launcher
from thinkgate.engine.modeling.base import LoadOptions, Model
from thinkgate.engine.state.batch import EMPTY, Chances, Ints, RowBatch
from thinkgate.engine.state.windows import Paths

Drafts = tuple[NDArray[np.integer], Chances]
"""[rows, count] tokens, and for each the probability that it is accepted if those before it are. 0 is no draft."""


class Candidates(NamedTuple):
    """A drafter's next `length` tokens for each of some rows."""

    length: int
    wait: Callable[[], Drafts]
    on_device: bool = False
    """They are in the rows' chains of the draft table, so that the host need not wait for them."""


class Ranking(NamedTuple):
    """A drafter's static buffers of candidates for trees, each [lines, MAX_WIDTH], the best first."""

    tokens: Tensor
    chances: Tensor


@dataclass(frozen=True)
class DraftSource:
    """What a drafter's model is made from, before any weights are loaded."""

    config: EngineConfig
    speculative: SpeculativeConfig
    target: Checkpoint
    options: LoadOptions
    """The target's options."""


@dataclass(frozen=True)
class DraftLoader:
    """How to load a drafter's model, and what memory to expect."""

    load: Callable[[Model], Model]
    """Takes the loaded target."""
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0
    load_in_int8: Callable[[], Model] | None = None
    """For a draft model, which tuning may find to be faster so."""


@dataclass(frozen=True)
class DraftContext:
    config: SpeculativeConfig
    buffers: Buffers
    inputs: SampleInputs
    target: ModelRunner
    runner: ModelRunner
    """The runner of the drafter's model, or the target's if it has none."""


class Drafter:
    """On its own, the drafter that proposes nothing. One with no model overrides only `propose`."""

    max_tree_depth = 0
    """How deep a tree it can rank candidates for."""
    is_autoregressive = False
    """Each round costs a forward pass over the window's new tokens."""
    has_confidence_head = False
    """Its chances come from a trained head. They need no calibration, and are worth the host's wait."""
    launchers: Sequence[Launcher] = ()
    """Its graphs, for start-up to warm up, capture and check."""
    written_by_target: Sequence[ModelRunner] = ()
    """The runners whose KV the target's forward writes."""
    ranking: Ranking

    def __init__(self, context: DraftContext) -> None:
        self._config, self._buffers = context.config, context.buffers
        self._table, self._windows = context.buffers.requests, context.buffers.windows

    @classmethod
    def prepare(cls, source: DraftSource) -> DraftLoader | None:
        """Finds its model, if it has one. Raises StartupError for what can be refused before the long load."""
        return None

    @classmethod
    def example_state(cls, model: Model, target: ModelRunner) -> Tensor | None:
        """Returns [1, state size], if its model reads the target's hidden states."""
        return None

    def read_target(self, batch: RowBatch) -> None:
        """Takes what it needs of the target's hidden states, before the next forward overwrites them."""

    def catch_up(self, batch: RowBatch, paths: Paths, rounds: int) -> RowBatch:
        """Launches its model on the tokens that are about to be committed. Returns those, if it is a draft model."""
        return EMPTY

    def begin(self, rows: Ints, rounds: int) -> Ints:
        """These rows have committed, and want so many rounds. Returns those that it can draft for."""
        return rows

    def feed(self, rows: Ints) -> None:
        """Launches its model on the tokens of these windows that it has not seen."""

    def propose(self, rows: Ints, masks: NDArray[np.integer], count: int) -> Candidates:
        """Returns up to `count` tokens to follow each window. `masks` has the mask of the first."""
        return Candidates(
            count, lambda: (np.zeros((len(rows), count), np.int32), np.zeros((len(rows), count)))
        )

    def rank(self, rows: Ints, depth: int, width: int) -> Ints:
        """Ranks what may follow the best `width` nodes at this depth. Returns [rows, width] lines of `ranking`."""
        raise NotImplementedError

    def release(self, row: int) -> None:
        """Forgets the sequence that had this row."""
