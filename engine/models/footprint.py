"""Estimates, from a checkpoint's headers alone, the memory that a model will take once it is loaded."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.checkpoint.files import StoredTensor
from thinkgate.engine.config import Quantization, StartupError
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.matrices import INT4_GROUP_SIZE
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.config import LATENT_FAMILIES, Architecture, is_native, text_config
from thinkgate.engine.modeling.weights import FLOATS, Weights
from thinkgate.engine.models.deepseek.compressed import INDEXED
from thinkgate.engine.models.heads.mtp import LAYOUTS

_ROUNDED_BYTES = {"int8": 1.0, "int4": 0.5 + 4 / INT4_GROUP_SIZE}
_CODE_BYTES = {"I32": 4, "U8": 1, "I8": 1}
_FP8_BLOCK = 128
_MERGED_AWAY = ("qzeros", "zero_point", "g_idx")
_VISION_TOWER = re.compile(r"(model\.)?(visual|vision_model|vision_tower|connector|mm_projector)\.")
_ON_EVERY_RANK = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv|compressor|indexer|gate|hc_\w+)(\.|$)")
"""Of DeepSeek's models."""


@dataclass(frozen=True)
class _Loaded:
    tensor: StoredTensor
    quantized: bool
    """It is, or is part of, a quantized weight."""
    ours: bool
    """Our GEMMs will hold it."""
    copies: int
    """Over all ranks."""


class Footprint:
    """Sizes are summed over the `options.shard.size` ranks, so what each holds whole counts once for each."""

    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._checkpoint, self._options = checkpoint, options
        self._kernels = kernels_for(options.device)
        self._weights = Weights(checkpoint, options)
        self._native = is_native(checkpoint.config, options)
        self._latent = self._native and text_config(checkpoint.config).model_type in LATENT_FAMILIES
        self._loaded = self._find()

    def weight_bytes(self, scheme: Quantization | None) -> int:
        """At their peak: the Transformers backend quantizes only once it has loaded."""
        return int(
            sum(each.copies * self._bytes(each, scheme if self._native else None) for each in self._loaded)
        )

    def copy_bytes(self, scheme: Quantization) -> int:
        """Of the copy that `--draft self` makes, which shares what cannot be quantized."""
        if any(each.quantized and each.tensor.dtype in _CODE_BYTES for each in self._loaded):
            raise StartupError(
                f"--draft self would be no faster than {self._checkpoint.name!r}, whose weights are packed already; "
                "use a draft model, its MTP head, or --spec-method ngram."
            )
        weights = sum(each.tensor.numel for each in self._loaded if self._can_round(each.tensor))
        return int(weights * _ROUNDED_BYTES[scheme])

    @property
    def kv_bytes_per_token(self) -> int:
        """At least: windows do not count. 0 for the Transformers backend, which learns it by running the model."""
        if not self._native:
            return 0
        if self._latent:
            values = _latent_values(text_config(self._checkpoint.config))
            return self._options.shard.size * values * self._options.kv_dtype.itemsize
        arch = Architecture.from_config(self._checkpoint.config)
        kv_heads = max(arch.kv_heads, self._options.shard.size)
        layers = sum(not arch.windows[layer] for layer in arch.attention_layers)
        return 2 * layers * kv_heads * arch.head_size * self._options.kv_dtype.itemsize

    def _find(self) -> list[_Loaded]:
        root = self._mtp_root()
        loaded = self._natively() if self._native else self._by_transformers()
        return [each for each in loaded if not (root and each.tensor.name.startswith(root))]

    def _mtp_root(self) -> str | None:
        depth = getattr(self._checkpoint.config.get_text_config(), "num_hidden_layers", 0)
        roots = ((layout.root.format(depth=depth) + ".", layout.projections[0]) for layout in LAYOUTS)
        return next((root for root, projection in roots if self._weights.has_matrix(root + projection)), None)

    def _natively(self) -> list[_Loaded]:
        weights, loaded = self._weights, []
        for name, tensor in weights.files.headers.items():
            # Some releases of V4 keep another kind of drafter where the MTP head was.
            if not (_VISION_TOWER.match(name) or name.startswith("mtp.")):
                quantized, whole = weights.is_quantized(name), self._latent and _ON_EVERY_RANK.search(name)
                widened = quantized and ("embed" in name or "kv_b_proj" in name)
                loaded.append(
                    _Loaded(tensor, quantized, not widened, self._options.shard.size if whole else 1)
                )
        return loaded

    def _by_transformers(self) -> list[_Loaded]:
        # Importing transformers' model code takes seconds.
        from thinkgate.engine.models.hf.loader import needs_replacement, preview_replacement, reporting

        weights, ranks = self._weights, self._options.shard.size
        if not needs_replacement(weights):
            return [_Loaded(tensor, False, False, 1) for tensor in weights.files.headers.values()]
        with reporting(f"the model {self._checkpoint.name!r}"):
            plan = preview_replacement(self._checkpoint.config, weights)
        taken = plan.parameters
        parameters = {name: parameter for parameter, source in plan.sources.items() for name in source.names}
        return [
            _Loaded(
                tensor, weights.is_quantized(name), parameter in taken, 1 if taken.get(parameter) else ranks
            )
            for name, tensor in weights.files.headers.items()
            if (parameter := parameters.get(weights.plain_name(name)))
        ]

    def _can_round(self, tensor: StoredTensor) -> bool:
        stacked = ".experts." in tensor.name and not (self._native and self._kernels.pack)
        return len(tensor.shape) > 1 and not stacked and "scale" not in tensor.name

    def _bytes(self, loaded: _Loaded, scheme: Quantization | None) -> float:
        tensor, wide = loaded.tensor, self._options.dtype.itemsize
        is_fp8 = tensor.dtype == "F8_E4M3" and "scale" not in tensor.name
        if loaded.quantized and not is_fp8:
            return self._packed_bytes(loaded)
        if scheme and self._can_round(tensor):
            return tensor.numel * (
                1 if "embed" in tensor.name or "lm_head" in tensor.name else _ROUNDED_BYTES[scheme]
            )
        if is_fp8 and loaded.ours and self._kernels.has_fp8:
            return tensor.numel * (1 + 4 / _FP8_BLOCK)
        packs = self._kernels.pack and (loaded.ours or self._can_round(tensor))
        return tensor.numel * (2 if packs and tensor.dtype in ("BF16", "F16") else wide)

    def _packed_bytes(self, loaded: _Loaded) -> float:
        tensor = loaded.tensor
        if tensor.name.endswith(_MERGED_AWAY) or len(tensor.shape) < 2:
            return 0
        if tensor.dtype in _CODE_BYTES and "scale" not in tensor.name:
            stored = tensor.numel * _CODE_BYTES[tensor.dtype]
            return stored if loaded.ours else 2 * stored * self._options.dtype.itemsize
        # An integer group's scale and zero point share a word, and an FP4 scale keeps its byte.
        return loaded.ours * tensor.numel * (4 if tensor.dtype in FLOATS else 1)


def _latent_values(config: Any) -> int:
    """What one of DeepSeek's models keeps of a token for good. Every rank keeps it all."""
    if config.model_type != "deepseek_v4":
        index = config.index_head_dim if config.model_type == "deepseek_v32" else 0
        return int(config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim + index))
    rates = config.compress_rates
    widths = [
        (config.head_dim + config.index_head_dim * (kind == INDEXED), kind) for kind in config.layer_types
    ]
    return sum(width // rates[kind] for width, kind in widths if kind in rates)


class MtpFootprint(Footprint):
    """Of a checkpoint's MTP head, which shares the target's embedding and output matrix. Rank 0 holds it whole."""

    def _find(self) -> list[_Loaded]:
        root, weights = self._mtp_root(), self._weights
        return [
            _Loaded(tensor, weights.is_quantized(name), True, 1)
            for name, tensor in weights.files.headers.items()
            if root and name.startswith(root) and not name.endswith(("embed_tokens.weight", "head.weight"))
        ]
