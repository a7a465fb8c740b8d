"""Has transformers build a model from safetensors, whole or not at all.

No code comes from the checkpoint or from the hub, and no weight is left at its random initial value.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from thinkgate.engine.config import StartupError, first_line
from thinkgate.engine.modeling.tensor_files import module_of
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.hf.experts import RankExperts
from thinkgate.engine.models.hf.linears import Linears
from thinkgate.engine.models.hf.replacement import ReplacementPlan, plan_replacement


def text_model_class(config: Any) -> tuple[Any, Any]:
    """The class that serves this checkpoint's text, and the config that it takes."""
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model")
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        found = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        text_only = found.config_class is config.sub_configs.get("text_config")
        return found, config.get_text_config() if text_only else config
    # Some multimodal models, which can serve text as well, are not listed as causal.
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config
    raise ValueError(f"{config.model_type} is not a causal language model")


def needs_replacement(weights: Weights) -> bool:
    return weights.format is not None or weights.options.shard.size > 1


def preview_replacement(config: Any, weights: Weights) -> ReplacementPlan:
    """What `read_pretrained` will do, with no tensor read. Call it under `reporting`."""
    model_class, config = text_model_class(config)
    with torch.device("meta"):
        hf_model = model_class(_unquantized(config))
    return plan_replacement(hf_model, weights)


def read_pretrained(
    model_class: Any,
    config: Any,
    weights: Weights,
    linears: Linears,
    extra: Mapping[str, Tensor] | None = None,
) -> Any:
    """`from_pretrained`, on `weights` and `extra`. Call it under `reporting`."""
    plan = ReplacementPlan({})

    def replace_modules(hf_model: Any) -> None:
        nonlocal plan
        plan = plan_replacement(hf_model, weights)
        for name in plan.parameters:
            _withhold(hf_model, name)

    names = set(map(weights.plain_name, weights.files.headers))
    tensors = {
        name: _Widened(weights, name) if weights.is_quantized(name) else weights.files.lazy(name)
        for name in names
    }
    hf_model, report = model_class.from_pretrained(
        None,
        state_dict=tensors | dict(extra or {}),
        config=_unquantized(config),
        quantization_config=_Hook(replace_modules) if needs_replacement(weights) else None,
        dtype=weights.options.dtype,
        device_map=weights.options.device,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it has no tensor for {missing[0]} ({len(missing)} missing in all)")
    if mismatched := sorted(report["mismatched_keys"]):
        tensor, found, wanted = mismatched[0]
        raise ValueError(f"it has {tensor} of shape {list(found)}, where its config implies {list(wanted)}")
    hf_model.requires_grad_(False)
    for name, split in plan.linears.items():
        linears.load(hf_model.get_submodule(name), plan.sources[f"{name}.weight"].names[0], split, weights)
    for name, matrices in plan.experts.items():
        module = hf_model.get_submodule(name)
        module.forward = RankExperts(
            module, {each: plan.sources[f"{name}.{each}"] for each in matrices}, weights
        )
    return hf_model.eval()


@contextmanager
def reporting(name: str) -> Iterator[None]:
    """Turn any failure to load into one sentence, in place of transformers' own warnings and tables."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise StartupError(f"Cannot load {name}: {first_line(error).rstrip('.')}.") from error
    finally:
        logging.set_verbosity(verbosity)


@dataclass(frozen=True)
class _Widened:
    """A quantized weight that none of our GEMMs takes on. As with a file's slice, indexing it reads it."""

    weights: Weights
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        module, stacked = module_of(self.name)
        if not stacked:
            return self.weights.dequantized(module)[index]
        experts, dtype = range(self.weights.files.header(self.name).shape[0]), self.weights.options.dtype
        return torch.stack([self.weights.dequantized(module, expert).to(dtype) for expert in experts])[index]


class _Hook(QuantizationConfigMixin):
    """A quantizer is how transformers lets a model be changed after it is built and before it is loaded."""

    def __init__(self, change: Callable[[Any], None]) -> None:
        self.quant_method: Any = "thinkgate"
        self.change = change

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("thinkgate")
class _HookRunner(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.change(model)  # type: ignore[attr-defined]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.remove_quantization_config(model)


def _withhold(hf_model: Any, parameter: str) -> None:
    """Leave its shape, but nothing that transformers would load or make room for."""
    owner, _, name = parameter.rpartition(".")
    module = hf_model.get_submodule(owner)
    setattr(module, name, module._parameters.pop(name).data)


def _unquantized(config: Any) -> Any:
    """transformers would widen the weights, or multiply with kernels that it downloads."""
    config = copy.deepcopy(config)
    for holder in (config, config.get_text_config(decoder=True)):
        vars(holder).pop("quantization_config", None)
    return config
