"""The server's settings, fixed at start-up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinkgate.engine.config import EngineConfig


@dataclass(frozen=True)
class Limits:
    """What one client may cost. Each field is a flag of the same name."""

    max_body_bytes: int = 16 << 20
    max_json_depth: int = 256
    max_json_values: int = 1 << 20
    max_n: int = 16
    max_logprobs: int = 20
    max_queued_requests: int = 1024
    max_stream_backlog: int = 16384
    client_timeout: float = 60.0


@dataclass(frozen=True)
class ImageSettings:
    max_count: int = 100
    """In one request."""
    max_pixels: int = 64_000_000
    """Of one image, as it is sent."""
    allowed_domains: frozenset[str] = frozenset()
    allowed_folder: Path | None = None


@dataclass(frozen=True)
class SamplingDefaults:
    """What a request gets for the options that it leaves out."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class TokenRules:
    """What the model's generation config asks of every reply."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    """Added to a request's own. A suppressed token's is far beyond what a request can undo."""
    stops: tuple[str, ...] = ()
    """For a request that sends none."""
    min_tokens: int = 0
    """For a request that sends none."""


@dataclass(frozen=True)
class Settings:
    engine: EngineConfig
    folder: Path
    """Where the model's tokenizer and configs are."""
    names: tuple[str, ...]
    """What the model is called in requests. Replies use the first."""
    chat_template: str | None
    call_format: str
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    sampling: SamplingDefaults = SamplingDefaults()
    token_rules: TokenRules = TokenRules()
    seed: int | None = None
    """Seeds the seeds of requests that send none."""
    reasoning_fields: tuple[str, ...] = ("reasoning",)
    answer_reserve: int | None = None
    reasoning_budget_message: str | None = None
    """Written before an end marker that the server forces. None is the default message, and "" is none."""
    tool_stream: bool = False
    show_schema: bool = True
    second_thoughts: bool = True
    """Think again when the mask overrules the model inside a value."""
    thinking_token_budget: int | None = None
    """For a request that sets no budget and no effort."""
    thinking_early_exit: bool = False
    prompt_tokens_details: bool = True
    """Tell clients how much of their prompt was cached."""
    allow_control_tokens: bool = False
    """Tokenize control tokens in users' and tools' messages as control tokens, not as text."""
    limits: Limits = Limits()
    images: ImageSettings = ImageSettings()
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    log_requests: bool = True
