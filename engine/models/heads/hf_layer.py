"""An MTP module's layer as a transformers model of depth one, run as the Transformers backend runs any other.

Its tensors are only renamed to those of a first layer, so transformers converts them as it does the target's.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.modeling.base import Batch
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.heads.native_layer import Normalize
from thinkgate.engine.models.hf.backbone import Backbone, fix_rotary_scaling
from thinkgate.engine.models.hf.linears import Linears
from thinkgate.engine.models.hf.loader import read_pretrained, reporting
from thinkgate.engine.models.hf.probe import SAMPLE_TOKENS, choose_executor


class TransformersMtpLayer:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, layer: str, norm: str) -> None:
        self._weights, options = weights, weights.options
        with reporting(f"the MTP head of {checkpoint.name!r}"):
            own = _as_first_layer(weights, layer, norm)
            config = _one_layer(
                checkpoint.config, routed=any(".experts." in name for name in own.files.headers)
            )
            embedding = {"embed_tokens.weight": torch.zeros(config.vocab_size, config.hidden_size)}
            module = read_pretrained(MODEL_MAPPING[type(config)], config, own, Linears(options), embedding)
            fix_rotary_scaling(module, options)
            rng = torch.Generator().manual_seed(0)
            sample = torch.randn(SAMPLE_TOKENS, config.hidden_size, generator=rng)
            self._executor, self.traits = choose_executor(
                Backbone(module), sample.to(options.device, options.dtype), options
            )
            self._norm = module.norm

    def read_norm(self, module: str) -> Normalize:
        norm = copy.deepcopy(self._norm)
        norm.weight.copy_(self._weights.tensor(f"{module}.weight", norm.weight.shape))
        return lambda hidden: norm(hidden).to(hidden.dtype)

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._executor.allocate_cache(blocks, block_size)

    def run(self, batch: Batch, inputs: Tensor) -> Tensor:
        return self._executor.run(batch, inputs)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._executor.move_kv(sources, destinations)

    def release(self, req_index: int) -> None:
        self._executor.release(req_index)


def _as_first_layer(weights: Weights, layer: str, norm: str) -> Weights:
    """What the model has no use for is ignored."""
    # The first prefix that fits counts.
    renamings = {f"{norm}.": "norm.", f"{layer}.": "layers.0."}
    names = {}
    for name in weights.files.headers:
        if prefix := next(filter(name.startswith, renamings), None):
            names[renamings[prefix] + name.removeprefix(prefix)] = name
    return weights.renamed(names)


def _one_layer(whole: Any, routed: bool) -> Any:
    """The layer attends as the target's last does, but is never recurrent."""
    config = copy.deepcopy(whole.get_text_config(decoder=True))
    config.num_hidden_layers, config.vocab_size = 1, 1
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [{"linear_attention": "full_attention"}.get(kinds[-1], kinds[-1])]
    if kinds := getattr(config, "mlp_layer_types", None):
        config.mlp_layer_types = [kinds[-1] if routed else "dense"]
    if kinds := getattr(config, "indexer_types", None):
        config.indexer_types = kinds[:1]
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = 0 if routed else 1
    if hasattr(config, "mlp_only_layers"):
        config.mlp_only_layers, config.decoder_sparse_step = [] if routed else [0], 1
    return config
