"""What crosses between the server and the engine: a request goes down once, its events come up once."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Literal, NamedTuple

from thinkgate.engine.images.layouts import Grid, ImageLayout
from thinkgate.grammar.constraints import Constraint
from thinkgate.grammar.overruling import Overruled
from thinkgate.reasoning.formats import Phase
from thinkgate.reasoning.tracker import ReasoningEnd


@dataclass(frozen=True)
class SamplingParams:
    seed: int = 0
    choice: int = 0
    """Which of a request's `n` choices this is. Each has its own noise."""
    temperature: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    """How many alternatives to report beside each token's own log-probability."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens. Such a prompt is computed in full, whatever the prefix cache holds."""

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty

    @property
    def has_penalties(self) -> bool:
        return self.penalties != (1, 0, 0)


@dataclass(frozen=True, eq=False)
class PromptImage:
    data: bytes = field(repr=False)
    """Its file, which the server has checked."""
    digest: bytes
    """Of the file, the detail and the request's cache salt."""
    low_detail: bool
    grid: Grid
    num_embeddings: int
    start: int
    end: int
    """The image tokens from `start` to `end` in the prompt take its embeddings, in order."""


@dataclass(frozen=True)
class EngineCoreRequest:
    id: str
    prompt_token_ids: list[int]
    max_tokens: int
    """At least 1, and with the prompt at most the model's length."""
    sampling: SamplingParams = SamplingParams()
    constraint: Constraint | None = None
    first_phase: Phase = Phase.ANSWER
    continues_text: bool = False
    """The prompt stops in mid-text, so leading whitespace belongs to the reply."""
    thinking_budget: int | None = None
    """The most tokens between the markers."""
    answer_reserve: int = 0
    """Tokens of `max_tokens` that reasoning, with its markers, must leave."""
    budget_message: str = ""
    """Written, inside the budget, before an end marker that the server forces."""
    marker_padding: tuple[str, str] = ("", "")
    """The whitespace that the chat template puts before and after the end marker."""
    conversation: bool = False
    """An end of turn or a loop inside the thought closes the thought, unless `ignore_eos` is set."""
    turn_start_token_ids: tuple[int, ...] = ()
    """In a conversation, control tokens that open another turn, and so end this one."""
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    streamed: bool = True
    """False holds every constrained answer back until it is validated, so that it can be resampled."""
    cache_salt: str = ""
    images: tuple[PromptImage, ...] = ()
    must_think: bool = False
    """The request asked for thinking, so the server opens the thought and masks an empty one."""
    second_thoughts: bool = False
    """Think again when the mask overrules the model inside a value, or when final validation fails."""
    early_exit: bool = False
    """Try answers during the thought, and keep one that is settled."""
    max_tool_calls: int | None = None
    streams_calls: bool = False
    """The client is shown each call while it is being written."""


class Origin(IntEnum):
    """Who first proposed a token. Each is the target's own sample all the same."""

    TARGET = 0
    DRAFTED = 1
    FORCED = 2


class Logprobs(NamedTuple):
    """From the target's own distribution, before masks, penalties and temperature."""

    chosen: float
    top: list[tuple[int, float]]


class Token(NamedTuple):
    """One committed token, and the text that it releases. Markers count as reasoning and release nothing.

    Bytes that might begin a marker are released by a later token, and a character may span tokens.
    """

    id: int
    phase: Phase
    """REASONING or ANSWER, or DONE for the stop token."""
    reasoning: bytes
    answer: bytes
    origin: Origin
    logprobs: Logprobs | None = None


class ErrorCode(Enum):
    BAD_CONSTRAINT = "bad_constraint"
    INVALID_ANSWER = "invalid_answer"
    SLOW_READER = "slow_reader"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class RequestError(Exception):
    """One request cannot go on. Others are not disturbed."""

    def __init__(self, code: ErrorCode, message: str, in_tools: bool = False) -> None:
        """`in_tools` lays a constraint's failure on a tool, and not on the answer's format."""
        super().__init__(code, message, in_tools)
        self.in_tools = in_tools
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


@dataclass(slots=True)
class EngineCoreOutput:
    """What one step did for one request. The first is sent once its constraint has compiled."""

    request_id: str
    tokens: list[Token] = field(default_factory=list)
    finish: Literal["stop", "length"] | None = None
    error: RequestError | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """For every token of the prompt but the first. Sent once, no later than the reply's first token."""
    cached_tokens: int = 0
    """This and the fields below are running totals."""
    discarded_tokens: int = 0
    """Tokens that are not sent: second thoughts, and answers that were taken back."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning_end: ReasoningEnd | None = None
    held_tokens: int = 0
    """Tokens that are generated and not yet sent. This one is a gauge."""
    second_thoughts: int = 0
    trial_tokens: int = 0
    """Tokens of the early exit's trial answers that were dropped."""
    overruled: tuple[Overruled, ...] = ()
    """In the output that finishes: the values of the answer that the mask forced."""
    second_reasoning: str = ""
    """In the output that finishes: the text of the second thoughts."""

    @property
    def reasoning_cut(self) -> bool:
        return self.reasoning_end is not None and self.reasoning_end.is_cut


@dataclass(slots=True)
class Stats:
    """Three gauges, then what happened since the last report."""

    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    preemptions: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    windows: Counter[tuple[Phase, int, int]] = field(default_factory=Counter)
    """Verified windows, by (phase at their start, drafts, accepted drafts)."""
    draft_lengths: list[int] = field(default_factory=list)
    """The length chosen at each step."""
    resamples: int = 0
    queue_seconds: list[float] = field(default_factory=list)
    compile_seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class EngineInfo:
    """What start-up settled."""

    max_model_len: int
    vocab_size: int
    summary: str
    """For the start-up line: device, dtype, model path, drafter and KV cache."""
    image_layout: ImageLayout | None = None
    """None if the model takes no images."""
    image_obstacle: str = ""
    """Why a model that could see does not."""
