"""DFlash: a few layers that guess a whole block of tokens in one forward. DFlash 2 and DSpark share this backbone.

Its KV cache holds the context: at each position that the target has read, a projection of the target's states
there. That depends on the prefix alone, so it lies in the target's blocks and is shared with them. A block's own
KV goes after the context, and the target's next forward writes over it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.layers.decoder_layer import Attention, DecoderLayer, Embedding
from thinkgate.engine.layers.kv_cache import CacheView, PagedCache
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.modeling.base import Batch, LoadOptions, Model, ModelTraits
from thinkgate.engine.modeling.config import Architecture, rotary_table
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.heads.dflash_config import Block, DFlashSettings, misfit
from thinkgate.engine.models.heads.dflash_heads import (
    BlockConvolution,
    CandidateSelector,
    ConfidenceHead,
    MarkovHead,
    Scorer,
    taps_in_block,
)
from thinkgate.engine.models.heads.draft_vocabulary import DraftVocabulary
from thinkgate.engine.models.heads.target import Target

_KNOWN_TENSORS = re.compile(
    r"(layers\.\d+\.(self_attn\.([qkvo]_proj|[qk]_norm|rotary_emb)|mlp\.(gate|up|down)_proj|(attention|mlp)_conv"
    r"|(input|post_attention)_layernorm)|fc|hidden_norm|norm|rotary_emb|embed_tokens|lm_head|d2t|t2d|verifier_\w+"
    r"|candidate_selector|markov_head|confidence_head)(\.|$)"
)


class BlockModel(Model, Protocol):
    """A drafter whose `forward` takes a block for each request, and returns a state for each row."""

    block: Block
    sequential: bool
    """A pick depends on the token before it."""
    keeps_candidates: bool
    """Its scorer keeps only a row's best few tokens, so a mask must come before it."""
    confidence: Callable[[Tensor, Tensor], Tensor] | None
    """States and the token before each, to the chance that each pick is accepted."""

    def store_context(self, batch: Batch, hidden: Tensor) -> None:
        """`batch` is the target's, and `hidden` is what its `forward` returned."""

    def draft_logits(self, states: Tensor) -> Tensor:
        """[rows, hidden size] to logits over its own vocabulary, which know nothing of other picks."""

    def scorer(self, states: Tensor, logits: Tensor) -> Scorer:
        """From those, to what is sampled: logits over the target's vocabulary."""


class _Layer:
    def __init__(
        self, weights: Weights, settings: DFlashSettings, arch: Architecture, table: Tensor, layer: int
    ) -> None:
        self._add_norm = kernels_for(weights.options.device).add_norm
        self._parts = DecoderLayer(weights, f"layers.{layer}", arch, table, layer)
        self.attention = cast(Attention, self._parts.attention)
        self.attention.params = replace(self.attention.params, causal=settings.causal[layer])
        self._convolutions = [
            BlockConvolution(weights, f"layers.{layer}.{name}_conv", arch.hidden_size, settings.dflash2)
            for name in ("attention", "mlp")
            if settings.dflash2
        ]

    def __call__(
        self, update: Tensor, residual: Tensor | None, cache: CacheView, in_block: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if in_block is None:
            return self._parts(update, residual, cache)
        parts, (of_attention, of_mlp) = self._parts, self._convolutions
        hidden, residual = self._add_norm(update, residual, parts.attention_norm)
        update = of_attention.around(partial(self.attention, cache=cache), hidden, in_block)
        hidden, residual = self._add_norm(update, residual, parts.mlp_norm)
        return of_mlp.around(parts.mlp, hidden, in_block), residual


class DFlashModel:
    def __init__(self, checkpoint: Checkpoint, target: Target, options: LoadOptions) -> None:
        self._settings = settings = DFlashSettings.read(checkpoint)
        settings.check(checkpoint, target.config)
        weights = _read_weights(checkpoint, options)
        self._arch = arch = replace(Architecture.from_config(settings.config), windows=settings.windows)
        depth, table = len(arch.windows), rotary_table(settings.config, options)
        self._add_norm = kernels_for(options.device).add_norm
        self._layers = [_Layer(weights, settings, arch, table, layer) for layer in range(depth)]
        self._norm = weights.norm("norm", arch.hidden_size, arch.epsilon)
        self._read_context(weights)
        self._read_embeddings(checkpoint, weights, target)
        self._read_heads(weights)
        self.block = settings.block
        self._cache = PagedCache.uniform(depth, arch.heads, arch.kv_heads, arch.head_size, options)
        description = f"{settings.name} in blocks of {self.block.size}"
        self.traits = ModelTraits(description, arch.vocab_size, self._cache.bytes_per_token, takes_trees=True)
        target.set_aux_hidden_state_layers(settings.aux_layers)

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._cache.allocate(blocks, block_size)

    def store_context(self, batch: Batch, hidden: Tensor) -> None:
        projected = self._fc(hidden[:, self._settings.target_hidden_size :])
        context, _ = self._add_norm(projected, None, self._context_norm)
        stacked = self._context_kv(context).view(len(context), len(self._layers), -1, self._arch.head_size)
        cache = self._cache.view(batch)
        for index, keys_and_values in enumerate(stacked.transpose(0, 1).contiguous()):
            cache.rotate_and_store(index, keys_and_values, self._layers[index].attention.rope)

    def forward(self, batch: Batch) -> Tensor:
        cache, dflash2 = self._cache.view(batch), self._settings.dflash2
        in_block = taps_in_block(batch, dflash2.conv_kernel_size) if dflash2 else None
        update, residual = self._embed(batch.tokens), None
        if self._embedding_scale != 1:
            update = update * self._embedding_scale
        for layer in self._layers:
            update, residual = layer(update, residual, cache, in_block)
        return self._add_norm(update, residual, self._norm)[0]

    def draft_logits(self, states: Tensor) -> Tensor:
        logits = self._head(states)
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        return (logits / self._softcap).tanh() * self._softcap if self._softcap > 0 else logits

    def scorer(self, states: Tensor, logits: Tensor) -> Scorer:
        score = self._selector.scorer(states, logits) if self._selector else lambda rows, _: logits[rows]
        return lambda rows, previous: self._vocabulary.widen(score(rows, previous))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.widen(self.draft_logits(hidden))

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._cache.move(sources, destinations)

    def release(self, req_index: int) -> None:
        """All state is in the paged cache."""

    def _read_context(self, weights: Weights) -> None:
        """Every layer makes its keys and values from the same context, so one GEMM serves them all."""
        arch, settings = self._arch, self._settings
        inputs = len(settings.aux_layers) * settings.target_hidden_size
        self._fc = linear([weights.matrix("fc", [arch.hidden_size, inputs])], weights.options)
        self._context_norm = weights.norm("hidden_norm", arch.hidden_size, arch.epsilon)
        matrices = [
            weights.matrix(
                f"layers.{layer}.self_attn.{name}_proj", [arch.kv_heads * arch.head_size, arch.hidden_size]
            )
            for layer in range(len(self._layers))
            for name in "kv"
        ]
        self._context_kv = linear(matrices, weights.options)

    def _read_embeddings(self, checkpoint: Checkpoint, weights: Weights, target: Target) -> None:
        """The embedding and the output matrix: its own, or else the target's, which may scale by themselves."""
        arch, settings = self._arch, self._settings
        self._embed: Callable[[Tensor], Tensor] = target.embed
        self._head: Callable[[Tensor], Tensor] = target.logits
        self._vocabulary = DraftVocabulary(
            weights, settings.draft_vocab_size, arch.vocab_size, partial(misfit, checkpoint)
        )
        embeds = weights.has_matrix("embed_tokens")
        scores = weights.has_matrix("lm_head") or settings.draft_vocab_size != arch.vocab_size
        if arch.hidden_size != settings.target_hidden_size and not (embeds and scores):
            raise misfit(
                checkpoint,
                f"its hidden size is {arch.hidden_size}, so it needs its own embed_tokens and lm_head",
            )
        if embeds:
            self._embed = Embedding(weights, "embed_tokens", arch.vocab_size, arch.hidden_size)
        if scores:
            matrix = weights.matrix("lm_head", [settings.draft_vocab_size, arch.hidden_size])
            self._head = linear([matrix], weights.options)
        scaled = not embeds and target.config.model_type.startswith("gemma")
        multiplied, capped = (
            not scores and getattr(target.config, key, None)
            for key in ("output_multiplier", "final_logit_softcapping")
        )
        self._embedding_scale = 1 if scaled else settings.embedding_scale
        self._logit_scale = 1 if multiplied else settings.logit_scale
        self._softcap = 0 if capped else settings.logit_softcap

    def _read_heads(self, weights: Weights) -> None:
        settings, dspark = self._settings, self._settings.dspark
        markov = MarkovHead(weights, settings, dspark) if dspark and dspark.markov_rank else None
        self._selector = (
            CandidateSelector(weights, settings, settings.dflash2) if settings.dflash2 else markov
        )
        self.sequential, self.keeps_candidates = self._selector is not None, settings.dflash2 is not None
        self.confidence: Callable[[Tensor, Tensor], Tensor] | None = None
        if dspark and dspark.confidence and weights.has_matrix("confidence_head.proj"):
            self.confidence = ConfidenceHead(weights, settings, dspark, markov)


def _read_weights(checkpoint: Checkpoint, options: LoadOptions) -> Weights:
    names = {name.removeprefix("model."): name for name in checkpoint.tensors}
    for name in names:
        if not _KNOWN_TENSORS.match(name):
            raise misfit(
                checkpoint, f"it has the tensor {name}, which is no part of DFlash, DFlash 2 or DSpark"
            )
    return Weights(checkpoint, options).renamed(names)
