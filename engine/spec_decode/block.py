"""Drafts with DFlash, DFlash 2 or DSpark, which guess a whole window in one forward.

The drafter's context is written in the target's own forward, so it never has a backlog. A window that needs no
mask goes to the target unseen. Under a grammar the host follows the picks: a forced token takes a pick's place,
and a pick is made again under its mask if it is illegal, or if it was made after another token. With shared noise,
a legal pick is the one that the mask would have given, unless a filter such as top-k had dropped that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import cast

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.core.draft_window import DraftWindow
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import NO_MASK, DeviceBuffers
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.model_worker import ModelWorker
from thinkgate.engine.modeling.config import Architecture
from thinkgate.engine.models.heads import load_block_model
from thinkgate.engine.models.heads.dflash import BlockModel
from thinkgate.engine.models.heads.dflash_config import DFlashSettings
from thinkgate.engine.protocol import Origin
from thinkgate.engine.spec_decode.base import SMALL_BATCH, DraftContext, Drafter, DraftLoader, DraftSource
from thinkgate.engine.spec_decode.block_sampler import BlockSampler, Picks, Repick

_WEIGHT_BYTES = {None: 2.0, "int8": 1.0, "int4": 0.5}
"""At least."""


@dataclass(eq=False)
class _Walk:
    """The host's way through one sequence's picks."""

    sequence: Sequence
    column: int
    picks: list[int]
    confidence: list[float]
    """Of each pick. Empty where it is not used."""
    num_taken: int = 0

    @property
    def next_pick(self) -> tuple[int, float]:
        """With its confidence."""
        index = self.sequence.window.size
        return self.picks[index], self.confidence[index] if self.confidence else 1.0


class BlockDrafter(Drafter):
    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._model = cast(BlockModel, context.worker.runner.model)
        self._sampler = cast(BlockSampler, context.worker.own_graphs)
        self._by_confidence = self._config.stops_when_unsure and self._model.confidence is not None
        self._in_flight: tuple[Picks, list[tuple[Sequence, DraftWindow, int]]] | None = None
        """With each window that waits for them, and its column."""
        self._chances: dict[Sequence, float] = {}

    @classmethod
    def prepare(cls, source: DraftSource) -> DraftLoader:
        speculative, download_dir = source.speculative, source.config.download_dir
        checkpoint = Checkpoint.find(
            str(speculative.model), speculative.revision, weights=False, download_dir=download_dir
        )
        settings = DFlashSettings.read(checkpoint)
        settings.check(checkpoint, source.target.config.get_text_config())
        checkpoint.fetch_weights()
        options = replace(source.options, quantization=speculative.quantization)
        arch = Architecture.from_config(settings.config)
        weights = sum(tensor.numel for tensor in checkpoint.tensors.values())
        return DraftLoader(
            lambda target: load_block_model(checkpoint, target, options),
            int(weights * _WEIGHT_BYTES[options.quantization]),
            2 * len(arch.windows) * arch.kv_heads * arch.head_size * options.dtype.itemsize,
        )

    @classmethod
    def equip(
        cls, config: SpeculativeConfig, worker: ModelWorker, target: ModelRunner, buffers: DeviceBuffers
    ) -> ModelWorker:
        target.after_forward = cast(BlockModel, worker.runner.model).store_context
        sampler = BlockSampler(worker, buffers, config.num_speculative_tokens)
        # Its runner and its sampler run only inside those graphs, and need none of their own.
        return replace(worker, graph_config=replace(worker.graph_config, graphs=False), own_graphs=sampler)

    def propose(self, committed: dict[Sequence, int], draft_length: int) -> None:
        self._chances.clear()
        if not (sequences := [sequence for sequence in committed if sequence.max_drafts > 0]):
            return
        config, longest = self._config, self._sampler.num_drafts
        constrained = {sequence for sequence in sequences if sequence.gate.needs_mask}
        forcing = config.forced_tokens and len(constrained) <= SMALL_BATCH
        followed = constrained if config.mask_drafts or forcing else set()
        length = longest if self._by_confidence else draft_length
        picks = self._sampler.launch(sequences, longest if followed else length)
        columns = {s: at for at, s in enumerate(sequences) if s.window.fill_next_mask(self._buffers.masks)}

        confidence = picks.wait_confidence() if self._by_confidence else []
        # A block has no rounds, so what the policy puts down to them is the cost of verifying too.
        price = self._policy.draft_price + self._policy.round_price / len(sequences)
        unseen = [(s, s.window, column) for s, column in columns.items() if s not in followed]
        for sequence, _, column in unseen:
            self._add_pending(sequence, length, confidence[column :: picks.stride], price)
        self._in_flight = (picks, unseen) if unseen else None
        if followed:
            tokens, stride = picks.wait(), picks.stride
            walks = [
                _Walk(s, at, tokens[at::stride], confidence[at::stride])
                for s, at in columns.items()
                if s in followed
            ]
            self._follow(walks, length, forcing, price)

    def collect(self) -> None:
        if self._in_flight:
            (picks, windows), self._in_flight = self._in_flight, None
            tokens, masks = picks.wait(), self._buffers.masks
            for sequence, window, column in windows:
                for token in (
                    tokens[column :: picks.stride][: window.size] if sequence.window is window else ()
                ):
                    window.push(token, Origin.DRAFTED, masks)

    def chance(self, sequence: Sequence) -> float:
        return self._chances[sequence] if sequence in self._chances else super().chance(sequence)

    def _add_pending(self, sequence: Sequence, length: int, confidence: list[float], price: float) -> None:
        """The first pick, and those after it whose chance is worth their price."""
        count = min(length, sequence.max_drafts)
        if chances := list(accumulate(confidence[:count], mul)):
            count = length = max(sum([chance > price for chance in chances]), 1)
            self._chances[sequence] = chances[count - 1]
        sequence.window.request(length)
        for _ in range(count):
            sequence.window.add_pending()

    def _follow(self, walks: list[_Walk], length: int, forcing: bool, price: float) -> None:
        """A round gives each window one draft. Only the picks that do not stand cost a launch."""
        for walk in walks:
            walk.sequence.window.request(1 if self._by_confidence else length)
        while walks := [walk for walk in walks if self._wants_pick(walk, length, forcing)]:
            repicked = self._repick([walk for walk in walks if not self._stands(walk)])
            walks = [walk for walk in walks if self._take(walk, *repicked.get(walk, walk.next_pick), price)]

    def _wants_pick(self, walk: _Walk, length: int, forcing: bool) -> bool:
        window, max_size, masks = walk.sequence.window, self._max_size(walk.sequence), self._buffers.masks
        if forcing:
            window.push_forced(max_size, masks)
        has_room = walk.num_taken < length and window.size < min(len(walk.picks), max_size)
        return has_room and window.fill_next_mask(masks)

    def _stands(self, walk: _Walk) -> bool:
        """Whether the pick that was made with the block serves as the next draft."""
        window, index = walk.sequence.window, walk.sequence.window.size
        if self._model.sequential and index and walk.picks[index - 1] != window.draft_ids[-1]:
            return False
        return not self._config.mask_drafts or window.allows(walk.picks[index], self._buffers.masks)

    def _repick(self, walks: list[_Walk]) -> dict[_Walk, tuple[int, float]]:
        if not walks:
            return {}
        masked = self._config.mask_drafts
        picks = self._sampler.repick(
            [
                Repick(w.sequence, w.column, w.sequence.window.mask_indices[-1] if masked else NO_MASK)
                for w in walks
            ]
        )
        confidence = picks.wait_confidence() or [1.0] * len(walks)
        return dict(zip(walks, zip(picks.wait(), confidence, strict=False), strict=False))

    def _take(self, walk: _Walk, token: int, confidence: float, price: float) -> bool:
        """False if the window ends here."""
        sequence, window = walk.sequence, walk.sequence.window
        walk.num_taken += 1
        if self._by_confidence:
            chance = self._chances.get(sequence, 1.0) * confidence
            if walk.num_taken > 1 and not chance > price:
                return False
            self._chances[sequence] = chance
            window.request(walk.num_taken)
        return window.push(token, Origin.DRAFTED, self._buffers.masks)
