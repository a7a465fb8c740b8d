"""How each model family writes its tool calls. A new format is one more row of `CALL_FORMATS`.

The grammar, the parser and the prompt all read the same row, so they cannot disagree. A row describes

    begin  head arguments tail  (separator  head arguments tail)*  end
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

NAME = "{name}"
INDEX = "{index}"
GEMMA_QUOTE = '<|"|>'
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Markup:
    """One argument in an XML-like style, where a string stands bare and any other value is JSON."""

    key_begin: str
    key_end: str
    value_begin: str
    value_end: str
    string_begin: str = ""
    """Stands in for `value_begin` before a string. Without it, only the schema tells "1" from 1."""
    padding: str = ""
    """Stands on both sides of a value and is no part of it."""
    python_literals: bool = False
    """A whole value may be one of `PYTHON_LITERALS`, as the template writes them."""


def _dsml_markup(prefix: str) -> Markup:
    flag = 'string="{}">'.format
    return Markup(f'<{prefix}parameter name="', '" ', flag("false"), f"</{prefix}parameter>", flag("true"))


MARKUPS = {
    "qwen_xml": Markup("<parameter=", ">", "", "</parameter>", padding="\n", python_literals=True),
    "seed_xml": Markup("<parameter=", ">", "", "</parameter>", python_literals=True),
    "minimax_xml": Markup('<parameter name="', '">', "", "</parameter>"),
    "glm_xml": Markup("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    "deepseek_xml": _dsml_markup("｜DSML｜"),
    "deepseek_v4_1_xml": _dsml_markup("｜DSML｜ "),
}


@dataclass(frozen=True)
class CallFormat:
    name: str
    opener: str
    """The text that every call section starts with, or "" where there is no one such text."""
    heads: tuple[str, ...]
    """What stands before the arguments, with `NAME` and perhaps `INDEX` in it. The first is the usual one."""
    tail: str = ""
    begin: str = ""
    end: str = ""
    separator: str | None = ""
    """None where a turn holds one call at most."""
    style: str = "json"
    """How arguments are written: "json", "gemma", "python", or a key of `MARKUPS`."""
    openings: tuple[str, ...] = ()
    """Without an `opener`: the texts that only a call may contain. They may have `NAME` in them."""
    call_id: str = ""
    """The shape of id that the model expects of its earlier calls, if it cares."""
    result_role: str = "user"
    """Who reports a call's result, when the template knows no tools."""
    tools_key: str = ""
    """The key of the system message under which such a template takes the tools."""
    template_signs: tuple[str, ...] = ()
    """A chat template that contains all of these uses this format."""
    aliases: tuple[str, ...] = ()

    def triggers(self, tools: Iterable[str]) -> list[str]:
        """The texts at which free text turns into a call."""
        names = list(tools)
        fixed = [text for text in self.openings or (self.opener,) if NAME not in text]
        return fixed + [text.replace(NAME, name) for text in self.openings if NAME in text for name in names]


def _dsml(name: str, prefix: str, section: str, style: str, signs: tuple[str, ...]) -> CallFormat:
    return CallFormat(
        name,
        opener=f"<{prefix}{section}>",
        begin=f"<{prefix}{section}>\n",
        heads=(f'<{prefix}invoke name="{NAME}">\n',),
        tail=f"</{prefix}invoke>",
        separator="\n",
        end=f"\n</{prefix}{section}>",
        style=style,
        template_signs=signs,
    )


_HERMES_HEAD = f'<tool_call>\n{{"name": "{NAME}", "arguments": '
_LLAMA_HEAD = f'{{"name": "{NAME}", "parameters": '
_HARMONY_HEADS = tuple(
    f"{address}{content_type}<|message|>"
    for address in (f"<|channel|>commentary to=functions.{NAME}", f"to=functions.{NAME}<|channel|>commentary")
    for content_type in (" <|constrain|>json", "<|constrain|>json", " json", "")
)

DESCRIBED = CallFormat("described", "<tool_call>", (_HERMES_HEAD,), "}\n</tool_call>", separator="\n")
"""For a model with no format of its own, or none known here: the prompt teaches it this one."""

# Detection takes the first row whose signs match, so the more specific rows come first.
CALL_FORMATS = (
    CallFormat(
        "openai",
        opener="",
        heads=_HARMONY_HEADS,
        separator=None,
        openings=("<|channel|>", "to=functions."),
        template_signs=("<|channel|>", "commentary"),
        aliases=("harmony", "openai_gptoss"),
    ),
    CallFormat(
        "gemma4",
        opener="<|tool_call>",
        heads=(f"<|tool_call>call:{NAME}",),
        tail="<tool_call|>",
        style="gemma",
        template_signs=("<|tool_call>",),
    ),
    CallFormat(
        "mistral",
        opener="[TOOL_CALLS]",
        heads=(f"[TOOL_CALLS]{NAME}[ARGS]",),
        template_signs=("[TOOL_CALLS]", "[ARGS]"),
    ),
    _dsml("deepseek_v32", "｜DSML｜", "function_calls", "deepseek_xml", ("DSML", "function_calls")),
    _dsml("deepseek_v41", "｜DSML｜ ", "calls", "deepseek_v4_1_xml", ("DSML", " calls>")),
    _dsml("deepseek_v4", "｜DSML｜", "tool_calls", "deepseek_xml", ("DSML",)),
    CallFormat(
        "deepseek_v31",
        opener="<｜tool▁calls▁begin｜>",
        begin="<｜tool▁calls▁begin｜>",
        heads=(f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>",),
        tail="<｜tool▁call▁end｜>",
        end="<｜tool▁calls▁end｜>",
        result_role="tool",
        template_signs=("['name'] + '<｜tool▁sep｜>'",),
    ),
    CallFormat(
        "deepseek_v3",
        opener="<｜tool▁calls▁begin｜>",
        begin="<｜tool▁calls▁begin｜>",
        heads=(f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",),
        tail="\n```<｜tool▁call▁end｜>",
        separator="\n",
        end="<｜tool▁calls▁end｜>",
        result_role="tool",
        # The distilled models' template has the markers too, but not this: they never learnt to call.
        template_signs=("<｜tool▁sep｜>", "is_first_sp"),
        aliases=("deepseek_r1",),
    ),
    CallFormat(
        "kimi_k2",
        opener="<|tool_calls_section_begin|>",
        begin="<|tool_calls_section_begin|>",
        heads=(f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>",),
        tail="<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        call_id=f"functions.{NAME}:{INDEX}",
        template_signs=("<|tool_calls_section_begin|>",),
    ),
    CallFormat(
        "glm47",
        opener="<tool_call>",
        heads=(f"<tool_call>{NAME}",),
        tail="</tool_call>",
        style="glm_xml",
        template_signs=("<arg_key>",),
        aliases=("glm45",),
    ),
    CallFormat(
        "olmo3",
        opener="<function_calls>",
        begin="<function_calls>",
        heads=(f"{NAME}(",),
        tail=")",
        separator="\n",
        end="</function_calls>",
        style="python",
        result_role="environment",
        tools_key="functions",
        template_signs=("<function_calls>", "<functions>"),
    ),
    CallFormat(
        "seed_oss",
        opener="<seed:tool_call>",
        heads=(f"<seed:tool_call>\n<function={NAME}>\n",),
        tail="</function>\n</seed:tool_call>",
        separator="\n",
        style="seed_xml",
        template_signs=("<seed:tool_call>",),
    ),
    CallFormat(
        "minimax_m2",
        opener="<minimax:tool_call>",
        begin="<minimax:tool_call>\n",
        heads=(f'<invoke name="{NAME}">\n',),
        tail="</invoke>",
        separator="\n",
        end="\n</minimax:tool_call>",
        style="minimax_xml",
        template_signs=("<minimax:tool_call>",),
    ),
    CallFormat(
        "qwen3_xml",
        opener="<tool_call>",
        heads=(f"<tool_call>\n<function={NAME}>\n",),
        tail="</function>\n</tool_call>",
        separator="\n",
        style="qwen_xml",
        template_signs=("<tool_call>", "<function="),
        aliases=("qwen3_coder",),
    ),
    CallFormat(
        "hermes",
        opener="<tool_call>",
        heads=(_HERMES_HEAD,),
        tail="}\n</tool_call>",
        separator="\n",
        template_signs=("<tool_call>",),
        aliases=("qwen3",),
    ),
    CallFormat(
        "llama3_json",
        opener="",
        heads=(_LLAMA_HEAD, f"<|python_tag|>{_LLAMA_HEAD}"),
        tail="}",
        separator=None,
        openings=("<|python_tag|>", f'{{"name": "{NAME}"'),
        template_signs=("ipython", '"parameters": '),
        aliases=("llama4_json",),
    ),
    DESCRIBED,
)


def find_call_format(name: str) -> CallFormat:
    for row in CALL_FORMATS:
        if name == row.name or name in row.aliases:
            return row
    known = ", ".join(sorted(row.name for row in CALL_FORMATS))
    raise ValueError(f"Unknown tool call parser {name!r}; choose one of {known}.")


def detect_call_format(template: str) -> CallFormat:
    """The format that a chat template's source shows. `DESCRIBED` has no signs, and so matches any."""
    return next(row for row in CALL_FORMATS if all(sign in template for sign in row.template_signs))
