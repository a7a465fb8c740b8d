"""How each model family marks its reasoning. A new format is one more row of `FORMATS`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum


class Phase(IntEnum):
    UNDECIDED = 0
    REASONING = 1
    ANSWER = 2
    DONE = 3


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    start: str = "<think>"
    end: str = "</think>"
    call_opener_ends_reasoning: bool = False
    answer_headers: tuple[str, ...] = ()
    """The variants of a header that may stand before the answer. It is not returned."""
    opened_by_server: bool = False
    """The template knows nothing of reasoning, so the server appends `start` to the prompt."""
    template_signs: tuple[str, ...] = ()
    """A chat template that contains all of these uses this format."""
    aliases: tuple[str, ...] = ()


_HARMONY_HEADERS = tuple(
    f"<|channel|>final{content_type}<|message|>"
    for content_type in ("", " json", *(f"{s}<|constrain|>{t}" for s in ("", " ") for t in ("json", "JSON")))
)

# Detection takes the first row whose signs match, so the more specific rows come first.
FORMATS = (
    ReasoningFormat(
        "openai_gptoss",
        start="<|channel|>analysis<|message|>",
        end="<|end|><|start|>assistant",
        answer_headers=_HARMONY_HEADERS,
        template_signs=("<|channel|>", "analysis"),
    ),
    ReasoningFormat(
        "gemma4",
        start="<|channel>thought\n",
        end="<channel|>",
        call_opener_ends_reasoning=True,
        template_signs=("<channel|>",),
    ),
    ReasoningFormat("mistral", start="[THINK]", end="[/THINK]", template_signs=("[/THINK]",)),
    ReasoningFormat(
        "deepseek_v32", call_opener_ends_reasoning=True, template_signs=("DSML", "function_calls")
    ),
    ReasoningFormat(
        "deepseek_v4", call_opener_ends_reasoning=True, template_signs=("DSML",), aliases=("deepseek_v41",)
    ),
    ReasoningFormat("deepseek_v3", template_signs=("<｜Assistant｜>", "</think>", "thinking")),
    ReasoningFormat("deepseek_r1", template_signs=("<｜Assistant｜>", "</think>")),
    ReasoningFormat(
        "kimi_k2",
        call_opener_ends_reasoning=True,
        template_signs=("<|tool_calls_section_begin|>", "</think>"),
    ),
    ReasoningFormat(
        "glm47", call_opener_ends_reasoning=True, template_signs=("<arg_key>", "</think>"), aliases=("glm45",)
    ),
    ReasoningFormat(
        "seed_oss",
        start="<seed:think>",
        end="</seed:think>",
        call_opener_ends_reasoning=True,
        template_signs=("</seed:think>",),
    ),
    ReasoningFormat(
        "minimax_m2", call_opener_ends_reasoning=True, template_signs=("minimax:tool_call", "<think>")
    ),
    ReasoningFormat("olmo3", template_signs=("<functions>", "<think>")),
    ReasoningFormat("qwen3", call_opener_ends_reasoning=True, template_signs=("think>",)),
    ReasoningFormat("think", opened_by_server=True),
)


def find_format(name: str) -> ReasoningFormat:
    for row in FORMATS:
        if name == row.name or name in row.aliases:
            return row
    known = ", ".join(sorted(row.name for row in FORMATS))
    raise ValueError(f"Unknown reasoning parser {name!r}; choose one of {known}.")


def detect_format(template: str) -> ReasoningFormat | None:
    """The format that a chat template's source shows, if any."""
    matching = (r for r in FORMATS if r.template_signs and all(sign in template for sign in r.template_signs))
    return next(matching, None)


def first_phase(reasoning_format: ReasoningFormat | None, prompt: str) -> Phase:
    """Where a reply starts. Only the prompt's tail counts, so markers in the conversation play no part."""
    if reasoning_format is None:
        return Phase.ANSWER
    tail = prompt.rstrip()
    if tail.endswith(reasoning_format.start.rstrip()):
        return Phase.REASONING
    # Harmony's end marker is also how every turn begins: there the header is what closes the question.
    endings = reasoning_format.answer_headers or (reasoning_format.end.rstrip(),)
    return Phase.ANSWER if tail.endswith(endings) else Phase.UNDECIDED


def continued_phase(reasoning_format: ReasoningFormat | None, turn: str) -> Phase:
    """Where a reply starts when it continues `turn`, the assistant's own unfinished turn as rendered."""
    if reasoning_format is None:
        return Phase.ANSWER
    if not turn.strip():
        return Phase.UNDECIDED
    _, opened, rest = turn.partition(reasoning_format.start.rstrip())
    return Phase.REASONING if opened and reasoning_format.end not in rest else Phase.ANSWER
