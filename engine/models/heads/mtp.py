"""The multi-token prediction module that a checkpoint holds beside its target.

It joins the target's state with the next token's embedding, runs one decoder layer, and shares the target's
embedding and output matrix. Layouts differ in names and order alone, so each is a row of data. Only the first
module is read: further drafts run it again on its own state.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.modeling.base import Batch, LoadOptions
from thinkgate.engine.modeling.config import LATENT_FAMILIES, unsupported
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.deepseek.model import DeepseekMtpLayer
from thinkgate.engine.models.heads.native_layer import MtpLayer, NativeMtpLayer
from thinkgate.engine.models.heads.target import Target


@dataclass(frozen=True)
class Layout:
    """Modules are named below `root`, where {depth} is the target's number of layers."""

    name: str
    root: str
    embedding_norm: str
    state_norm: str
    projections: tuple[str, ...]
    """One over the embedding and the state side by side, or one for each."""
    final_norm: str
    layer: str = ""
    state_first: bool = False
    reads_stream: bool = False
    """It reads the target's residual stream, before the final norm."""
    blanks_first_embedding: bool = False
    """vLLM zeroes the embedding at position 0 for every layout, but transformers keeps it for DeepSeek and GLM."""


_DEEPSEEK = Layout("DeepSeek-V3", "model.layers.{depth}", "enorm", "hnorm", ("eh_proj",), "shared_head.norm")
LAYOUTS = (
    _DEEPSEEK,
    replace(_DEEPSEEK, root="model.language_model.layers.{depth}"),
    replace(_DEEPSEEK, root="language_model.model.layers.{depth}"),
    Layout("DeepSeek-V4", "mtp.0", "enorm", "hnorm", ("e_proj", "h_proj"), "norm", reads_stream=True),
    Layout("Qwen3.5", "mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", ("fc",), "norm", ".layers.0"),
    Layout(
        "MiMo",
        "model.mtp_layers.0",
        "token_layernorm",
        "hidden_layernorm",
        ("input_proj",),
        "final_layernorm",
        state_first=True,
        reads_stream=True,
        blanks_first_embedding=True,
    ),
)


class MtpHead:
    """Its state is the normed output. With several residual streams, they follow it, as in the target's."""

    def __init__(self, layout: Layout, layer: MtpLayer, weights: Weights, target: Target) -> None:
        self._layout, self._layer, self._target = layout, layer, target
        self._hidden_size, self._streams = target.config.hidden_size, _streams(target)
        self._embedding_norm = layer.read_norm(f"{layout.root}.{layout.embedding_norm}")
        self._state_norm = layer.read_norm(f"{layout.root}.{layout.state_norm}")
        self._join = linear([_read_projection(layout, weights, self._hidden_size)], weights.options)
        description = f"MTP in {layout.name}'s layout on {layer.traits.description}"
        self.traits = replace(layer.traits, description=description, vocab_size=target.traits.vocab_size)
        target.set_aux_hidden_state_layers([target.config.num_hidden_layers] if layout.reads_stream else [])

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._layer.allocate_cache(blocks, block_size)

    def project(self, hidden: Tensor) -> Tensor:
        return hidden if self._streams > 1 else hidden[:, -self._hidden_size :]

    def forward(self, batch: Batch) -> Tensor:
        assert batch.states is not None
        embeddings = self._target.embed(batch.tokens)
        if self._layout.blanks_first_embedding:
            embeddings = embeddings * (batch.positions > 0)[:, None]
        embeddings = self._embedding_norm(embeddings)
        if self._streams > 1:
            embeddings = embeddings.repeat_interleave(self._streams, 0)
        states = self._state_norm(
            batch.states[:, -self._streams * self._hidden_size :].reshape(-1, self._hidden_size)
        )
        joined = torch.cat([states, embeddings] if self._layout.state_first else [embeddings, states], 1)
        return self._layer.run(batch, self._join(joined).view(len(batch.tokens), -1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target.logits(hidden)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._layer.move_kv(sources, destinations)

    def release(self, req_index: int) -> None:
        self._layer.release(req_index)


def load_mtp(checkpoint: Checkpoint, target: Target, options: LoadOptions) -> MtpHead:
    weights = Weights(checkpoint, options)
    layout = _find_layout(checkpoint, weights, target)
    layer, norm = layout.root + layout.layer, f"{layout.root}.{layout.final_norm}"
    if unsupported(target.config) is None:
        native = DeepseekMtpLayer if target.config.model_type in LATENT_FAMILIES else NativeMtpLayer
        return MtpHead(layout, native(weights, layer, norm, target.config), weights, target)
    # Importing transformers' model code takes seconds.
    from thinkgate.engine.models.heads.hf_layer import TransformersMtpLayer

    return MtpHead(layout, TransformersMtpLayer(checkpoint, weights, layer, norm), weights, target)


def _find_layout(checkpoint: Checkpoint, weights: Weights, target: Target) -> Layout:
    """By the tensors, since many a fine-tuned model still counts in its config a head that it has dropped."""
    for layout in LAYOUTS:
        root = layout.root.format(depth=target.config.num_hidden_layers)
        # Only our own layers take several residual streams.
        fits = _streams(target) == 1 or (layout.reads_stream and unsupported(target.config) is None)
        if fits and weights.has_matrix(f"{root}.{layout.projections[0]}"):
            return replace(layout, root=root)
    names = ", ".join(dict.fromkeys(layout.name for layout in LAYOUTS))
    raise StartupError(
        f"The model {checkpoint.name!r} has no MTP head in a known layout ({names}); "
        'use another "method" in --speculative-config, such as "ngram".'
    )


def _read_projection(layout: Layout, weights: Weights, hidden_size: int) -> AnyMatrix:
    modules = [f"{layout.root}.{module}" for module in layout.projections]
    parts = [weights.matrix(module, [hidden_size, 2 * hidden_size // len(modules)]) for module in modules]
    return (
        parts[0] if len(parts) == 1 else Matrix(torch.cat([part.dequantized().float() for part in parts], 1))
    )


def _streams(target: Target) -> int:
    return getattr(target.config, "hc_mult", 1)
