"""The engine's settings, fixed at start-up."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from thinkgate.grammar.constraints import GrammarSettings
from thinkgate.reasoning.formats import ReasoningFormat

KvCacheDtype = Literal["auto", "fp8"]
Quantization = Literal["int8", "int4"]


class StartupError(Exception):
    """Start-up cannot go on. The message is one sentence for the operator."""


class KernelFailure(StartupError):
    """A start-up failure that tuning may have caused, so that a start on the default kernels may still work."""


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    """A key of `spec_decode.methods.METHODS`."""
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int = 5
    """The most tokens that the drafter guesses in a step. Forced tokens and a lookup's come on top."""
    adaptive: bool = True
    """Choose the draft length each step. False always drafts `num_speculative_tokens`."""
    mask_drafts: bool = True
    forced_tokens: bool = True
    prompt_lookup: bool = True
    """Draft from earlier text too, where that is measured to pay."""
    use_confidence: bool = True
    """End each window where the drafter is unsure."""
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 5
    quantization: Quantization | None = None
    """Of a draft model's matrices, or of the target's copy, where the default is int4."""
    kv_cache_dtype: KvCacheDtype | None = None
    """Of the drafter's own cache. None follows the target's, but gives most draft models fp8 on a GPU."""
    tree_nodes: int | None = None
    """The number of draft nodes in every tree. None leaves the choice to the engine."""

    @property
    def looks_up(self) -> bool:
        return self.adaptive and self.prompt_lookup

    @property
    def stops_when_unsure(self) -> bool:
        return self.adaptive and self.use_confidence


LOOKUP_ONLY = SpeculativeConfig("", num_speculative_tokens=0)
"""Where no drafter is named: prompt lookup and forced tokens, if rolling them back is free."""


@dataclass(frozen=True)
class EngineConfig:
    model: str
    revision: str | None = None
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Quantization | None = None
    """Round the target's matrices as they are loaded."""
    kv_cache_dtype: KvCacheDtype = "auto"
    download_dir: str | None = None
    """Where hub models are kept, in place of the Hugging Face cache."""
    hf_overrides: dict[str, Any] | None = None
    """Merged into the target's config.json."""
    model_impl: Literal["auto", "thinkgate", "transformers"] = "auto"
    language_model_only: bool = False
    """Leave the vision tower unloaded."""
    mm_processor_kwargs: dict[str, Any] | None = None
    """How images are scaled, in place of the checkpoint's own settings."""
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    block_size: int = 16
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    autotune: bool = True
    """Time the GPU kernels' candidate settings at start-up, and use the fastest."""
    async_scheduling: bool = True
    tensor_parallel_size: int = 1
    speculative: SpeculativeConfig | None = None
    reasoning: ReasoningFormat | None = None
    grammar: GrammarSettings = field(default_factory=GrammarSettings)
    max_redraws: int = 4
    stop_loops: bool = True
    """End an answer as `length` once it repeats itself without end."""
    stall_seconds: float = 120.0
    """An engine that makes no progress for this long counts as dead."""
    max_restarts: int = 5
    """Failures in a row after which the engine is given up."""
