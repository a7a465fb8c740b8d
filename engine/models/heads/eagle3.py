"""An EAGLE-3 head: a layer or so of its own, fed by several of the target's, over a reduced vocabulary.

Its logits span the target's vocabulary, with -inf for a token that it cannot propose, so the sampler and the masks
treat it as any other model. Under a mask a position may be left with no token at all.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.types import RMSNorm
from thinkgate.engine.layers.decoder_layer import Attention, DecoderLayer, Embedding
from thinkgate.engine.layers.kv_cache import CacheView, PagedCache
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.layers.mlp import Mlp, read_mlp
from thinkgate.engine.modeling.base import Batch, LoadOptions, ModelTraits
from thinkgate.engine.modeling.config import Architecture, rotary_table
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.heads.draft_vocabulary import DraftVocabulary
from thinkgate.engine.models.heads.eagle3_config import Eagle3Settings, misfit
from thinkgate.engine.models.heads.target import Target


class _FirstLayer:
    """Attends over the embedding and the state side by side. Only the state goes on as the residual."""

    def __init__(
        self, weights: Weights, module: str, arch: Architecture, table: Tensor, normed: bool
    ) -> None:
        self._add_norm = kernels_for(weights.options.device).add_norm
        self._residual_is_normed = normed
        self._embedding_norm = weights.norm(f"{module}.input_layernorm", arch.hidden_size, arch.epsilon)
        self._state_norm = weights.norm(f"{module}.hidden_norm", arch.hidden_size, arch.epsilon)
        self._attention = Attention(weights, f"{module}.self_attn", arch, table, 0, 2 * arch.hidden_size)
        self._mlp_norm = weights.norm(f"{module}.post_attention_layernorm", arch.hidden_size, arch.epsilon)
        self._mlp = Mlp(
            read_mlp(weights, f"{module}.mlp", arch.hidden_size, arch.intermediate_size), weights.options
        )

    def __call__(self, embeddings: Tensor, states: Tensor, cache: CacheView) -> tuple[Tensor, Tensor | None]:
        embeddings, _ = self._add_norm(embeddings, None, self._embedding_norm)
        normed, _ = self._add_norm(states, None, self._state_norm)
        update = self._attention(torch.cat([embeddings, normed], 1), cache)
        hidden, residual = self._add_norm(
            update, normed if self._residual_is_normed else states, self._mlp_norm
        )
        return self._mlp(hidden), residual


class _AuxProjection:
    """Projects the target's auxiliary hidden states to one state."""

    def __init__(
        self, weights: Weights, root: str, settings: Eagle3Settings, target_hidden_size: int
    ) -> None:
        count, epsilon = len(settings.aux_layers), settings.config.rms_norm_eps
        self._add_norm = kernels_for(weights.options.device).add_norm
        self._stages: list[list[RMSNorm]] = []
        if settings.norm_before_fc:
            self._stages.append([weights.norm(f"{root}input_norm", count * target_hidden_size, epsilon)])
        if settings.fc_norm:
            self._stages.append(
                [
                    weights.norm(f"{root}fc_norm.{index}", target_hidden_size, epsilon)
                    for index in range(count)
                ]
            )
        matrix = weights.matrix(f"{root}fc", [settings.config.hidden_size, count * target_hidden_size])
        self._fc = linear([matrix], weights.options)

    def __call__(self, streams: Tensor) -> Tensor:
        for norms in self._stages:
            parts = zip(streams.chunk(len(norms), 1), norms, strict=True)
            streams = torch.cat([self._add_norm(part.contiguous(), None, norm)[0] for part, norm in parts], 1)
        return self._fc(streams.contiguous())


class Eagle3Head:
    def __init__(self, checkpoint: Checkpoint, target: Target, options: LoadOptions) -> None:
        weights = Weights(checkpoint, options)
        root, first = _find_first_layer(checkpoint, weights)
        self._settings = settings = Eagle3Settings.read(checkpoint, target)
        arch, table = Architecture.from_config(settings.config), rotary_table(settings.config, options)
        self._target_hidden_size, depth = target.config.hidden_size, len(arch.windows)
        embeds = weights.has_matrix(f"{root}embed_tokens")
        if arch.hidden_size != self._target_hidden_size and not (embeds and settings.aux_layers):
            raise misfit(
                checkpoint, f"its hidden size is {arch.hidden_size}, so it needs its own embed_tokens and fc"
            )
        self._embed = (
            Embedding(weights, f"{root}embed_tokens", arch.vocab_size, arch.hidden_size)
            if embeds
            else target.embed
        )
        self._aux_projection = (
            _AuxProjection(weights, root, settings, self._target_hidden_size) if settings.aux_layers else None
        )
        self._first = _FirstLayer(weights, first, arch, table, settings.norm_before_residual)
        self._layers = [
            DecoderLayer(weights, f"{root}layers.{layer}", arch, table, layer) for layer in range(1, depth)
        ]
        self._norm = weights.norm(f"{root}norm", arch.hidden_size, arch.epsilon)
        self._add_norm = kernels_for(options.device).add_norm
        self._vocabulary = DraftVocabulary(
            weights, settings.draft_vocab_size, arch.vocab_size, partial(misfit, checkpoint)
        )
        # A head with the whole vocabulary may leave out the output matrix, to share the target's.
        shares = (
            not weights.has_matrix("lm_head")
            and settings.draft_vocab_size == arch.vocab_size
            and arch.hidden_size == self._target_hidden_size
        )
        matrix = None if shares else weights.matrix("lm_head", [settings.draft_vocab_size, arch.hidden_size])
        self._head = linear([matrix], options) if matrix else target.logits
        self._cache = PagedCache.uniform(depth, arch.heads, arch.kv_heads, arch.head_size, options)
        description = f"EAGLE-3 over {settings.draft_vocab_size:,} tokens"
        self.traits = ModelTraits(description, arch.vocab_size, self._cache.bytes_per_token, takes_trees=True)
        target.set_aux_hidden_state_layers(settings.aux_layers)

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._cache.allocate(blocks, block_size)

    def project(self, hidden: Tensor) -> Tensor:
        return self._aux_projection(hidden[:, self._target_hidden_size :]) if self._aux_projection else hidden

    def forward(self, batch: Batch) -> Tensor:
        assert batch.states is not None
        cache = self._cache.view(batch)
        update, residual = self._first(self._embed(batch.tokens), batch.states.contiguous(), cache)
        for layer in self._layers:
            update, residual = layer(update, residual, cache)
        normed, stream = self._add_norm(update, residual, self._norm)
        return normed if self._settings.norm_output else stream

    def logits(self, hidden: Tensor) -> Tensor:
        normed = hidden if self._settings.norm_output else self._add_norm(hidden, None, self._norm)[0]
        logits = self._head(normed)
        if self._settings.logit_scale != 1:
            logits = logits * self._settings.logit_scale
        return self._vocabulary.widen(logits)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._cache.move(sources, destinations)

    def release(self, req_index: int) -> None:
        """All state is in the paged cache."""


def _find_first_layer(checkpoint: Checkpoint, weights: Weights) -> tuple[str, str]:
    """The prefix of the head's tensors, and the first layer's module."""
    for root in ("", "model."):
        for module in (f"{root}midlayer", f"{root}layers.0"):
            if f"{module}.hidden_norm.weight" in weights:
                return root, module
    raise misfit(
        checkpoint, "it has no tensor midlayer.hidden_norm.weight, so it is some other kind of model"
    )
