"""Has transformers build a model from safetensors, whole or not at all.

No code comes from the checkpoint or from the hub, and no weight is left at its random initial value.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.distributed import DistributedConfig
from transformers.utils import logging

from thinkgate.engine.config import StartupError, first_line
from thinkgate.engine.models.base import LoadOptions

_WIDENED = ("fp8", "mxfp4")
"""transformers multiplies in these formats with kernels that it downloads, so they are widened instead."""


def quantization_method(config: Any) -> str | None:
    settings = _quantization(config)
    return str(settings.get("quant_method", "an unnamed method")) if settings else None


def read_pretrained(builder: Any, config: Any, options: LoadOptions, source: Path | dict[str, Tensor]) -> Any:
    """`builder.from_pretrained`, on a folder or on tensors. Call it under `reporting`."""
    folder, tensors = (source, None) if isinstance(source, Path) else (None, source)
    hf_model, report = builder.from_pretrained(
        folder,
        state_dict=tensors,
        config=_widened(config),
        dtype=options.dtype,
        use_safetensors=True,
        use_kernels=False,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **_placement(config, options),
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it has no tensor for {missing[0]} ({len(missing)} missing in all)")
    if mismatched := sorted(report["mismatched_keys"]):
        tensor, found, wanted = mismatched[0]
        raise ValueError(f"it has {tensor} of shape {list(found)}, where its config implies {list(wanted)}")
    for name, parameter in hf_model.named_parameters():
        # Older versions widen MXFP4 experts to this, whatever was asked.
        if parameter.dtype == torch.bfloat16 and ".experts." in name:
            parameter.data = parameter.data.to(options.dtype)
    return hf_model.eval().requires_grad_(False)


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


def _placement(config: Any, options: LoadOptions) -> dict[str, Any]:
    ranks, text = options.shard.size, config.get_text_config(decoder=True)
    if ranks == 1:
        return {"device_map": options.device}
    if not text.base_model_tp_plan:
        raise ValueError(f"transformers cannot split {text.model_type} models; drop --tensor-parallel-size")
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    if heads % ranks and any("k_proj" in module for module in text.base_model_tp_plan):
        raise ValueError(f"--tensor-parallel-size {ranks} does not divide its {heads} KV heads")
    return {"distributed_config": DistributedConfig(tp_size=ranks)}


def _quantization(config: Any) -> dict[str, Any]:
    holders = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), {})


def _widened(config: Any) -> Any:
    method = quantization_method(config)
    if method is None:
        return config
    if method not in _WIDENED:
        raise ValueError(
            f"it is quantized with {method}, and the transformers backend reads only "
            f"{' and '.join(_WIDENED)}; use an unquantized checkpoint"
        )
    config = copy.deepcopy(config)
    config.quantization_config = _quantization(config) | {"dequantize": True}
    # AutoModelForCausalLM builds the text model of some multimodal checkpoints from this part alone.
    config.get_text_config(decoder=True).quantization_config = config.quantization_config
    return config
