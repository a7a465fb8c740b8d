"""Module replacement: decides which matrices of a transformers model we load, before transformers loads the rest.

Those are the ones that are stored quantized, which stay so, and the ones that are split over ranks. Linear layers
are split as the family's tensor-parallel plan says, and each rank holds some of the experts, whole.
"""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from thinkgate.engine.modeling.tensor_files import module_of
from thinkgate.engine.modeling.weights import Weights

logger = logging.getLogger(__name__)


class Split(Enum):
    """By its name in transformers' plans."""

    NONE = ""
    OUTPUTS = "colwise"
    INPUTS = "rowwise"
    OUTPUTS_THEN_GATHER = "colwise_gather_output"
    INPUTS_OF_WHOLE = "rowwise_split_input"


_SPLITS = {split.value: split for split in Split}
_PAIRED = (Split.OUTPUTS, Split.INPUTS)
"""What lies between two such layers sees a part of the heads, so neither can be split without the other."""
_WHOLE_STYLES = ("replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise", "embedding_colwise")
_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


@dataclass
class Source:
    """The checkpoint's tensors from which transformers would make one parameter, by their plain names."""

    parts: list[list[str]]
    """For experts, the gate projections and then the up projections, each by expert."""
    operations: list[tuple[str, int | None]]

    @property
    def names(self) -> list[str]:
        return [name for part in self.parts for name in part]

    @property
    def is_as_stored(self) -> bool:
        return not self.operations and len(self.names) == 1


@dataclass
class ReplacementPlan:
    sources: dict[str, Source]
    """By parameter, for all that the checkpoint holds."""
    linears: dict[str, Split] = field(default_factory=dict)
    """By module."""
    experts: dict[str, list[str]] = field(default_factory=dict)
    """By module, its two matrices."""

    @property
    def parameters(self) -> dict[str, bool]:
        """Those that we load, and whether each is split if there are several ranks."""
        linears = {f"{module}.weight": split is not Split.NONE for module, split in self.linears.items()}
        return linears | {
            f"{module}.{name}": True for module, names in self.experts.items() for name in names
        }


def plan_replacement(hf_model: Any, weights: Weights) -> ReplacementPlan:
    """For a model on the meta device, from the checkpoint's headers. ValueError if it cannot be split."""
    plan, ranks = ReplacementPlan(_find_sources(hf_model, weights)), weights.options.shard.size
    tied = {name for pair in hf_model.all_tied_weights_keys.items() for name in pair}
    readable = {}
    for name, module in hf_model.named_modules():
        source = plan.sources.get(f"{name}.weight")
        if type(module).forward is nn.Linear.forward and f"{name}.weight" not in tied:
            if source and source.is_as_stored and source.names[0].endswith(".weight"):
                readable[name] = source.names[0]
        elif matrices := _expert_matrices(name, module, plan, weights):
            plan.experts[name] = matrices
    splits = _splits(hf_model, set(readable), ranks) if ranks > 1 else {}
    for name, stored in readable.items():
        if name in splits or weights.is_quantized(stored):
            plan.linears[name] = splits.get(name, Split.NONE)
    if ranks > 1 and not (splits or plan.experts):
        raise ValueError(
            f"transformers cannot split {hf_model.config.model_type} models; drop --tensor-parallel-size"
        )
    return plan


def _find_sources(hf_model: Any, weights: Weights) -> dict[str, Source]:
    transforms, state = get_model_conversion_mapping(hf_model), hf_model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(set(map(weights.plain_name, weights.files.headers)), key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, hf_model.base_model_prefix, state)
        if target in state:
            found[target][pattern].append(name)
        elif name in state:
            found[name][None].append(name)
    sources = {}
    for target, names in found.items():
        if converter := by_pattern.get(next(iter(names))):
            operations = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
            sources[target] = Source([names[pattern] for pattern in converter.source_patterns], operations)
        else:
            sources[target] = Source(list(names.values()), [])
    return sources


def _expert_matrices(name: str, module: Any, plan: ReplacementPlan, weights: Weights) -> list[str]:
    """Empty unless these are experts of transformers' standard kind that we have cause to load."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return []
    matrices = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    ranks, wanted = weights.options.shard.size, False
    for matrix in matrices:
        source = plan.sources.get(f"{name}.{matrix}")
        if source is None or (count := len(getattr(module, matrix))) < ranks:
            return []
        first, quantized = source.names[0], any(map(weights.is_quantized, source.names))
        if source.is_as_stored:
            # Scales by block cannot be transposed with their weights.
            readable = module_of(first)[1] and not (quantized and module.is_transposed and first in weights)
        else:
            whole = all(len(part) == count for part in source.parts)
            readable = whole and source.operations in _STACKING and not module.is_transposed
        if not readable:
            return []
        wanted |= quantized or ranks > 1
    return matrices if wanted else []


def _splits(hf_model: Any, readable: set[str], ranks: int) -> dict[str, Split]:
    styles, splits, obstacle = hf_model.tp_plan or {}, {}, None
    for name in (*dict(hf_model.named_modules()), *dict(hf_model.named_parameters())):
        style = styles.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name))
        split = _SPLITS.get(style or "")
        if style and split and name in readable:
            splits[name] = split
        elif style and style not in _WHOLE_STYLES and split in (None, *_PAIRED) and ".experts" not in name:
            obstacle = f"{name} ({style})"
    if obstacle:
        logger.warning(
            "%s cannot be split, so every rank holds the attention layers and MLPs whole.", obstacle
        )
        return {name: split for name, split in splits.items() if split not in _PAIRED}
    if any(name.endswith("k_proj") and split is Split.OUTPUTS for name, split in splits.items()):
        text = hf_model.config.get_text_config(decoder=True)
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        if heads % ranks:
            raise ValueError(f"--tensor-parallel-size {ranks} does not divide its {heads} KV heads")
    return splits
