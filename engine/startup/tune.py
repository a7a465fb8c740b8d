"""Start-up, between loading and assembling: choosing the kernels for the loaded models, and compiling them."""

from __future__ import annotations

import gc
import logging
import math
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
import triton
from torch import Tensor

from thinkgate.engine.config import EngineConfig, KernelFailure, StartupError, first_line
from thinkgate.engine.distributed.driver import Driver
from thinkgate.engine.execution.model_runner import TREE_GRAPH_TOKENS
from thinkgate.engine.execution.sampler import MAX_SAMPLES
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.tuning.dry_run import compiling_kernels
from thinkgate.engine.kernels.tuning.results import ResultCache, winners
from thinkgate.engine.kernels.tuning.tuner import Tuner
from thinkgate.engine.kv_cache.state_cache import log_tokens
from thinkgate.engine.modeling.base import Batch, DraftHead, Model, RecurrentModel
from thinkgate.engine.models.llama import LlamaModel
from thinkgate.engine.spec_decode.methods import drafter_class
from thinkgate.engine.startup.assemble import LoadedModels, buffer_limits
from thinkgate.engine.startup.memory import allocate_blocks

if TYPE_CHECKING:
    from thinkgate.engine.models.heads.dflash import BlockModel

logger = logging.getLogger(__name__)

SECONDS_VARIABLE = "THINKGATE_TUNING_SECONDS"
_DEFAULT_SECONDS = 50.0  # With the rest of a start, about 90 s.
_DRAFT_WEIGHTS = "draft weights"
_AS_STORED, _INT8 = _DRAFT_FORMS = ("stored", "int8")
_DRAFT_SIZES = (1, 8, 64)  # Tokens in a round of drafting.


class KernelTuning:
    """Made before the models are loaded, since loading may already compile kernels."""

    def __init__(self, config: EngineConfig, choices: Choices) -> None:
        self._config, self._choices, self._seconds = config, choices, _time_limit()
        self._folder = Path(triton.knobs.cache.dir, "thinkgate")
        _give_triton_a_writable_cache()

    def run(self, loaded: LoadedModels) -> tuple[str, bool]:
        """Returns words for the start-up line, and whether the draft is faster with int8 weights."""
        try:
            return self._choose_and_compile(loaded)
        except Exception as error:
            if isinstance(error, StartupError) or not self._config.autotune:
                raise
            logger.exception("Tuning failed.")
            raise KernelFailure(f"Tuning failed ({type(error).__name__}: {first_line(error)}).") from error
        finally:
            # A timed graph that was freed later would take cuBLAS's workspace from under the graphs that serve.
            gc.collect()

    def _choose_and_compile(self, loaded: LoadedModels) -> tuple[str, bool]:
        started, outcome, draft = time.monotonic(), "default kernels", loaded.draft
        self._choices.clear()
        batches = _Batches(self._config, loaded, self._choices)
        ranks = loaded.target if isinstance(loaded.target, Driver) else None
        with torch.inference_mode(), ranks.skipping_kernels() if ranks else nullcontext():
            batches.allocate()
            if self._config.autotune:
                cache = ResultCache.of(self._choices.gpu, self._folder, triton.__version__)
                device, context = loaded.options.device, loaded.options.max_model_len
                tuner = Tuner(self._choices, device, cache, context, self._seconds)
                draft = self._tune(tuner, loaded, batches)
                outcome = _outcome(tuner, time.monotonic() - started, draft is not loaded.draft)
            with compiling_kernels():
                batches.run_every_band([draft])
        if ranks:
            ranks.share_choices(self._choices.chosen)
        return outcome, draft is not loaded.draft

    def _tune(self, tuner: Tuner, loaded: LoadedModels, batches: _Batches) -> Model | None:
        """Returns the draft to use. A draft model is rounded to 8 bits if that makes it faster."""
        draft, speculative = loaded.draft, self._config.speculative
        if not isinstance(draft, LlamaModel) or (speculative and speculative.quantization):
            tuner.tune(partial(batches.run_every_band, [draft]))
            return draft
        subject = draft.arch, draft.traits.description, loaded.options.dtype
        form = tuner.cached_winner(_DRAFT_WEIGHTS, subject, list(_DRAFT_FORMS))
        forms = {_AS_STORED: draft}
        if form != _AS_STORED:
            try:
                forms[_INT8] = draft.quantized("int8")
            except torch.OutOfMemoryError:
                form = _AS_STORED
        tuner.tune(partial(batches.run_every_band, [forms[form]] if form else list(forms.values())))
        if form is None:
            launches = {label: partial(batches.run_model, model) for label, model in forms.items()}
            sizes = sorted({min(size, self._config.max_num_seqs) for size in _DRAFT_SIZES})
            form = tuner.compare(_DRAFT_WEIGHTS, subject, launches, sizes)
        return forms[form]


class _Batches:
    """Runs the models on batches that lie wholly in the padding block."""

    def __init__(self, config: EngineConfig, loaded: LoadedModels, choices: Choices) -> None:
        self._config, self._loaded, self._choices = config, loaded, choices
        self._limits = buffer_limits(config, loaded)
        self._table = torch.zeros(
            config.max_num_seqs, self._limits.table_columns, dtype=torch.int32, device=loaded.options.device
        )

    def allocate(self) -> None:
        for model in self._loaded.models:
            if model.traits.slot_size:
                cast(RecurrentModel, model).allocate_states(1, log_tokens(self._limits))
            allocate_blocks(model, 1, self._limits, is_target=model is self._loaded.target)

    def run_every_band(self, drafts: Sequence[Model | None]) -> None:
        """A batch for each band of each operation that the models ask for."""
        sizes, done = {1, self._limits.batch_tokens}, set[int]()
        while sizes:
            for size in sorted(sizes):
                hidden = self.run_model(self._loaded.target, size)
                for draft in filter(None, drafts):
                    self.run_model(draft, size, hidden)
            done |= sizes
            bands = {band for operation in self._choices.operations for band in operation.bands}
            sizes = {band for band in bands if band < self._limits.batch_tokens} - done

    def run_model(self, model: Model, size: int, target_hidden: Tensor | None = None) -> Tensor:
        """A forward pass and its logits. Draft heads and block drafters also read the target's output."""
        batch = self._batch(size, model.traits.paged)
        grows_trees = (
            model is self._loaded.target or drafter_class(self._config.speculative).is_autoregressive
        )
        if self._limits.tree_rows and grows_trees:
            if size > TREE_GRAPH_TOKENS:  # Such a batch runs with trees or without, as its rows need.
                self._run(model, batch, target_hidden)
            batch = replace(batch, skips=batch.tokens.long(), rope_positions=batch.positions)
        return self._run(model, batch, target_hidden)

    def _run(self, model: Model, batch: Batch, target_hidden: Tensor | None) -> Tensor:
        if target_hidden is not None:
            target_hidden = target_hidden[:1].expand(len(batch.tokens), -1).contiguous()
            if hasattr(model, "project"):
                batch = replace(batch, states=cast(DraftHead, model).project(target_hidden))
            if hasattr(model, "store_context"):
                cast("BlockModel", model).store_context(batch, target_hidden)
        hidden = model.forward(batch)
        model.logits(hidden[:MAX_SAMPLES])
        model.release(0)
        return hidden

    def _batch(self, size: int, paged: bool) -> Batch:
        """One token and padding. A model with no paged cache skips padding, so it gets a prompt."""
        size = size if paged else min(size, self._limits.prefill_tokens, self._limits.max_model_len)
        zeros, requests = self._table.new_zeros(size), min(size, self._config.max_num_seqs)
        positions = zeros if paged else torch.arange(size, dtype=zeros.dtype, device=zeros.device)
        starts = self._table.new_zeros(requests + 1)
        starts[1:].fill_(1 if paged else size)
        return Batch(zeros, positions, zeros, starts, zeros[:requests], self._table)


def _outcome(tuner: Tuner, seconds: float, rounded_draft: bool) -> str:
    if cut_short := sum(result.time_limit is not None for result in tuner.results):
        logger.info(
            "Time ran out before every candidate was tried, for %d of %d choices; raise %s to try the rest.",
            cut_short,
            len(tuner.results),
            SECONDS_VARIABLE,
        )
    source = f"kernels tuned in {seconds:.0f} s" if tuner.contests else "kernels as tuned before"
    won = ", ".join(filter(None, (winners(tuner.results), f"{_DRAFT_WEIGHTS}: int8" * rounded_draft)))
    return f"{source} ({won})" if won else source


def _time_limit() -> float:
    text = os.environ.get(SECONDS_VARIABLE) or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise StartupError(f"{SECONDS_VARIABLE} is {text!r}; set it to a number of seconds, such as 120.")
    return seconds


def _give_triton_a_writable_cache() -> None:
    """Triton fails on a kernel that it cannot store. The variable reaches the other ranks too."""
    folder = triton.knobs.cache.dir
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="thinkgate-kernels-")
        logger.warning(
            "Triton's cache %s cannot be written (%s), so each start compiles the kernels again; set "
            "TRITON_CACHE_DIR to a folder that can.",
            folder,
            error.strerror,
        )
