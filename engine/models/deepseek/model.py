"""The whole model, and the middle of its MTP head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from tqdm import tqdm

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.layers.decoder_layer import Embedding
from thinkgate.engine.modeling.base import Batch, LoadOptions
from thinkgate.engine.modeling.cache_spec import WindowLayout
from thinkgate.engine.modeling.config import text_config
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.deepseek.block import Block
from thinkgate.engine.models.deepseek.names import with_published_names
from thinkgate.engine.models.deepseek.stack import Stack
from thinkgate.engine.models.native import describe, find_root, read_head


class _Cached(Block):
    """What the engine asks of anything with a cache."""

    _stack: Stack

    def allocate_cache(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        self._stack.cache.allocate(blocks, block_size, windows)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._stack.cache.move(sources, destinations)

    def release(self, req_index: int) -> None:
        """All state is in the paged cache."""


class DeepseekModel(_Cached):
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self.config = config = text_config(checkpoint.config)
        self._shard, weights = options.shard, Weights(checkpoint, options)
        if config.model_type == "deepseek_v4":
            weights, root, embedding, head = with_published_names(weights), "", "embed", "head"
        else:
            root = find_root(weights)
            embedding = f"{root}embed_tokens"
            head = "language_model.lm_head" if weights.has_matrix("language_model.lm_head") else "lm_head"
        # transformers saves Kimi's layers under the word that it has for those of the vision tower.
        word = "blocks" if f"{root}blocks.0.input_layernorm.weight" in weights else "layers"
        layers = [(number, f"{root}{word}.{number}") for number in range(config.num_hidden_layers)]
        progress = tqdm(layers, f"Loading {checkpoint.name}", unit="layer", disable=self._shard.rank > 0)
        self._stack = Stack(weights, config, progress, f"{root}norm")
        self.embed = Embedding(weights, embedding, config.vocab_size, config.hidden_size)
        tied = checkpoint.config.tie_word_embeddings or config.tie_word_embeddings
        self._head = read_head(weights, head, self.embed, tied)
        self._aux_layers: Sequence[int] = ()
        self.traits = replace(self._stack.traits, description=describe(config, weights, has_experts=True))

    def set_aux_hidden_state_layers(self, layers: Sequence[int]) -> None:
        """V4's residual streams lie side by side."""
        self._aux_layers = tuple(layers)

    def forward(self, batch: Batch) -> Tensor:
        return self._stack(batch, self.embed(batch.tokens), self._aux_layers)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._shard.join(self._head(hidden[:, : self.config.hidden_size]), self.config.vocab_size)


class DeepseekMtpLayer(_Cached):
    """For V4, `run` takes the residual streams side by side, and returns them after the state."""

    def __init__(self, weights: Weights, layer: str, norm: str, config: Any) -> None:
        is_v4 = config.model_type == "deepseek_v4"
        self._weights, self._config, self._aux_layers = weights, config, [1] * is_v4
        own = with_published_names(weights) if is_v4 else weights
        self._stack = Stack(own, config, [(config.num_hidden_layers, layer)], norm)
        self.traits = self._stack.traits

    def read_norm(self, module: str) -> Callable[[Tensor], Tensor]:
        norm = self._weights.norm(module, self._config.hidden_size, self._config.rms_norm_eps)
        kernels = kernels_for(self._weights.options.device)
        return lambda hidden: kernels.add_norm(hidden.contiguous(), None, norm)[0]

    def run(self, batch: Batch, inputs: Tensor) -> Tensor:
        return self._stack(batch, inputs, self._aux_layers)
