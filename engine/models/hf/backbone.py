"""A transformers model cut in two: the backbone, which makes hidden states, and the LM head, which makes logits.

Nothing here knows a family. Where the cut lies is found by watching one forward pass.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkgate.engine.modeling.base import LoadOptions

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")


class Backbone:
    """Runs one packed sequence of tokens, or of embeddings, and reads the residual stream where asked."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.config = module.config.get_text_config(decoder=True)
        self.aux_layers: Sequence[int] = ()
        parameters = inspect.signature(module.forward).parameters
        self.cache_keyword = next((name for name in CACHE_KEYWORDS if name in parameters), None)
        self.takes_positions = "position_ids" in parameters
        depth = getattr(self.config, "num_hidden_layers", None)
        lists = (part for part in module.get_decoder().modules() if isinstance(part, nn.ModuleList))
        self.layers: Sequence[nn.Module] = next((list(part) for part in lists if len(part) == depth), [])

    def __call__(self, inputs: Tensor, positions: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
        """Ids [tokens] or embeddings [tokens, hidden] to [tokens, hidden + auxiliary], and the cache after it."""
        streams: dict[int, Tensor] = {}
        with ExitStack() as hooks:
            for layer in set(self.aux_layers):
                hooks.enter_context(self._watch(layer, streams))
            output = self._run_rows(inputs[None], positions[None], **arguments)
        hidden = output[0][0]
        if self.aux_layers:
            hidden = torch.cat([hidden, *(streams[layer][0].flatten(1) for layer in self.aux_layers)], -1)
        return hidden, getattr(output, self.cache_keyword or "", None)

    def _run_rows(self, inputs: Tensor, positions: Tensor, **arguments: Any) -> Any:
        """transformers' own output, for [rows, tokens] of ids or embeddings."""
        if inputs.is_floating_point():
            arguments["inputs_embeds"] = inputs
        else:
            arguments["input_ids"] = inputs.long()
        if self.takes_positions:
            arguments["position_ids"] = positions.long()
        return self.module(**arguments, return_dict=True)

    def _watch(self, layer: int, streams: dict[int, Tensor]) -> Any:
        def entering(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            streams[layer] = arguments[0] if arguments else keywords["hidden_states"]

        def leaving(_: nn.Module, __: Any, output: Any) -> None:
            streams[layer] = output if isinstance(output, Tensor) else output[0]

        if layer == len(self.layers):
            return self.layers[-1].register_forward_hook(leaving)
        return self.layers[layer].register_forward_pre_hook(entering, with_kwargs=True)


class LmHead:
    """Hidden states to logits, with whatever scaling or capping the family puts around its output matrix."""

    def __init__(self, hf_model: Any, backbone: Any, output: Any, vocab_size: int) -> None:
        self._hf_model = hf_model
        self._backbone = backbone
        self._output = output
        self.hidden_size: int = output[0].shape[-1]
        self.vocab_size = vocab_size

    def __call__(self, hidden: Tensor) -> Tensor:
        """Runs the whole model, with the backbone made to return `hidden` [samples, hidden size] at once."""
        output = copy.copy(self._output)
        output[next(iter(output))] = hidden[None]
        tokens = hidden.new_zeros((1, len(hidden)), dtype=torch.long)
        self._backbone.forward = lambda *_, **__: output
        try:
            return self._hf_model(input_ids=tokens, use_cache=False, return_dict=True).logits[0]
        finally:
            del self._backbone.forward


def split(hf_model: Any, device: torch.device) -> tuple[Backbone, LmHead]:
    """The backbone is the outermost submodel that is called, and so the last to return."""
    returned: list[tuple[Any, Any]] = []
    with ExitStack() as hooks:
        for part in hf_model.modules():
            if isinstance(part, PreTrainedModel) and part is not hf_model:
                hook = part.register_forward_hook(lambda part, _, output: returned.append((part, output)))
                hooks.enter_context(hook)
        tokens = torch.zeros((1, 2), dtype=torch.long, device=device)
        logits = hf_model(input_ids=tokens, use_cache=False, return_dict=True).logits
    if not returned:
        raise ValueError("its hidden states cannot be told from its logits")
    return Backbone(returned[-1][0]), LmHead(hf_model, *returned[-1], logits.shape[-1])


def fix_rotary_scaling(hf_model: Any, options: LoadOptions) -> None:
    """A scaling that follows the sequence's length is fixed at the longest allowed.

    Cached keys cannot be rotated again, and one request must not change another's positions.
    """
    last = torch.tensor([[options.max_model_len - 1]], device=options.device)
    for part in hf_model.modules():
        if hasattr(part, "inv_freq") and getattr(part, "rope_type", None) in ("dynamic", "longrope"):
            part(last.to(options.dtype), last)
            part.rope_type = "default"
