"""Renders a conversation with the model's chat template, and reads the reply's first phase off the result."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateSyntaxError

from thinkgate.engine.checkpoint import first_line
from thinkgate.engine.config import StartupError
from thinkgate.grammar.tools import CallFormat
from thinkgate.reasoning.formats import Phase, ReasoningFormat, continued_phase, first_phase
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.request import Conversation
from thinkgate.server.inputs.template_caps import TemplateCaps
from thinkgate.server.inputs.tool_prompt import present_tools

# Templates disagree on the name, so whichever a client sets, both are.
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    phase: Phase
    continues_text: bool = False
    thinking_off: bool = False
    """The request switched thinking off, whether or not the template has a switch."""


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        source: str,
        reasoning: ReasoningFormat | None,
        calls: CallFormat,
        defaults: Mapping[str, Any],
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._reasoning = reasoning
        self._calls = calls
        self._defaults = defaults
        # The variables travel as keyword arguments, beside the renderer's own options.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self._check_variables(defaults)
        self._caps = TemplateCaps.probe(self._apply, source)

    def render(self, conversation: Conversation) -> RenderedPrompt:
        variables, thinking = self._variables(conversation)
        messages = self._caps.shape_system(conversation.messages)
        messages, tools = present_tools(
            self._calls, self._source, messages, [tool.for_template() for tool in conversation.tools]
        )
        messages = self._caps.shape_calls(messages)
        variables["tools"] = self._caps.shape_tools(tools)
        try:
            if conversation.continue_final_message:
                return self._continue(messages, variables, thinking)
            return self._begin(messages, variables, thinking, conversation.add_generation_prompt)
        except ApiError as error:
            error.param = error.param or conversation.param
            raise

    def _begin(
        self, messages: list[Json], variables: Json, thinking: bool | None, header: bool
    ) -> RenderedPrompt:
        text, form = self._apply(messages, add_generation_prompt=header, **variables), self._reasoning
        # With no header, the prompt may end in the user's own text, whose markers mean nothing.
        phase = first_phase(form, text if header else "")
        if form and form.opened_by_server and header and phase is Phase.UNDECIDED:
            text, phase = (text, Phase.ANSWER) if thinking is False else (text + form.start, Phase.REASONING)
        return RenderedPrompt(text, phase, thinking_off=thinking is False)

    def _continue(self, messages: list[Json], variables: Json, thinking: bool | None) -> RenderedPrompt:
        *earlier, last = messages
        if last["role"] != "assistant" or last.get("tool_calls") or not earlier:
            message = "continue_final_message needs a last message from the assistant, with no tool calls."
            raise ApiError(message, "continue_final_message")
        form, turn = self._reasoning, last["content"]
        if form and not turn and last.get("reasoning"):
            turn = f"{form.start.rstrip()}\n{last['reasoning'].lstrip()}"
        if not turn:
            return self._begin(earlier, variables, thinking, header=True)
        if not (form and turn.lstrip().startswith(form.start.rstrip())):
            text = self._apply(
                messages, add_generation_prompt=False, continue_final_message=True, **variables
            )
            return RenderedPrompt(text, Phase.ANSWER, continues_text=True)
        # Templates close or drop the thinking that they find in a message, so this turn goes in as written.
        header = self._begin(earlier, variables | dict.fromkeys(_SWITCHES, True), True, header=True)
        opened = header.phase is Phase.REASONING
        before = header.text.rpartition(form.start.rstrip())[0] if opened else header.text
        phase = continued_phase(form, turn)
        mid_text = phase is Phase.REASONING or first_phase(form, turn) is not Phase.ANSWER
        return RenderedPrompt(before + turn.lstrip(), phase, mid_text, thinking is False)

    def _variables(self, conversation: Conversation) -> tuple[Json, bool | None]:
        """The template's variables, and whether to think: the request's switch, its effort, our default."""
        self._check_variables(conversation.variables)
        variables = {**self._defaults, **conversation.variables}
        effort = conversation.effort
        switches = [
            *(conversation.variables.get(name) for name in _SWITCHES),
            None if effort is None else effort != "none",
            *(self._defaults.get(name) for name in _SWITCHES),
        ]
        thinking = next((switch for switch in switches if switch is not None), None)
        if thinking is None:
            return variables, None
        variables |= dict.fromkeys(_SWITCHES, thinking)
        if not thinking:
            effort = "none"
        elif effort in (None, "none"):
            # Where the effort is the template's only switch, thinking takes some.
            effort = "high" if "none" in self._caps.efforts and "reasoning_effort" not in variables else None
        known = effort and self._caps.nearest_effort(effort)
        if known and "reasoning_effort" not in conversation.variables:
            variables["reasoning_effort"] = known
        return variables, thinking

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            param = f"chat_template_kwargs.{name}"
            if name in self._reserved:
                raise ApiError(f"{param} is not a template variable that a request may set.", param)
            if name in _SWITCHES and not isinstance(value, bool | None):
                raise ApiError(f"{param} must be true or false, not {value!r}.", param)

    def _apply(self, messages: list[Json], add_generation_prompt: bool = True, **variables: Any) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except TemplateSyntaxError as error:
            reason = f"line {error.lineno}: {first_line(error).rstrip('.')}"
            raise StartupError(f"The chat template is not valid Jinja ({reason}).") from None
        except Exception as error:
            # A template is a program, and it refuses input with whatever exception its code runs into.
            message = f"The model's chat template refused this conversation: {first_line(error)}"
            raise ApiError(message, code="template_error") from None
        return text
