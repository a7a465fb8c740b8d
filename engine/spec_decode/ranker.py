"""Ranks a drafter's candidates under the target's noise, from its hidden states."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.sample_inputs import HIDDEN, MAX_SAMPLES, Fields, SampleInputs, SamplePoints
from thinkgate.engine.execution.transfer import Download
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.spec_decode.base import Candidates, Drafts, Ranking


class Ranker:
    def __init__(
        self, runner: ModelRunner, inputs: SampleInputs, width: int, largest: int, spare_words: int = 0
    ) -> None:
        """It gives `width` candidates for each of up to `largest` samples."""
        self._runner, self._inputs, self._width = runner, inputs, width
        self.graph_config = runner.graph_config.up_to(min(largest, MAX_SAMPLES))
        self._platform, size = self.graph_config.platform, self.graph_config.largest
        self._kernels = kernels_for(self._platform.device)
        # Tokens and chances lie side by side, so that one copy takes both to the host.
        self._results = torch.zeros((size, 2, width), dtype=torch.int32, device=self._platform.device)
        self.ranking = Ranking(self._results[:, 0], self._results[:, 1].view(torch.float32))
        self._graphs = CudaGraphRunner(self._run, inputs.num_fields * size + spare_words, self.graph_config)

    def rank(self, points: SamplePoints) -> None:
        """Launches no more points than its largest size, and leaves their candidates in `ranking`."""
        self._launch(self._inputs.pack(points))

    def propose(self, points: SamplePoints) -> Candidates:
        """Launches any number of points, and returns the best candidate of each."""
        fields, size = self._inputs.pack(points), self.graph_config.largest
        parts = [
            Download(self._launch(fields[:, first : first + size]), self._platform)
            for first in range(0, len(points.rows), size)
        ]

        def wait() -> Drafts:
            results = np.concatenate([part.wait() for part in parts])
            return results[:, 0], results[:, 1].view(np.float32)

        return Candidates(1, wait, on_device=True)

    def dummy_run(self, size: int, *, eager: bool = False) -> list[Tensor]:
        return [self._launch(self._inputs.dummies(size, len(self._runner.hidden)), eager)[:, 0, 0]]

    def capture(self, size: int) -> None:
        self._graphs.capture(size)

    def _launch(self, fields: Fields, eager: bool = False) -> Tensor:
        size = self._graphs.padded(fields.shape[1])
        self._graphs.run(self._inputs.pad(fields, size).ravel(), size, eager)
        return self._results[: fields.shape[1]]

    def _run(self, inputs: Tensor, size: int) -> None:
        """This is what a graph holds."""
        fields = self._inputs.view(inputs, size)
        ranked = self._rank(self._runner.hidden.index_select(0, fields[HIDDEN]), fields)
        self.ranking.tokens[:size], self.ranking.chances[:size] = ranked

    def _rank(self, hidden: Tensor, fields: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._runner.model.logits(hidden)
        tokens, chances = self._kernels.rank(logits, self._inputs.unpack(fields), self._width)
        if self._width == 1:  # A tree's builder writes its own nodes.
            self._inputs.publish(tokens[:, 0], fields)
        return tokens, chances
