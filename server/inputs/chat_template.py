"""Renders a conversation with the model's chat template, and reads the reply's first phase off the result."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from thinkgate.engine.checkpoint import first_line
from thinkgate.engine.config import StartupError
from thinkgate.grammar.tools import CallFormat
from thinkgate.grammar.tools.formats import DESCRIBED
from thinkgate.reasoning.formats import Phase, ReasoningFormat, continued_phase, first_phase
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.control_tokens import ControlTokens, Escaper, unescape
from thinkgate.server.inputs.history import (
    alternate,
    in_call_order,
    shape_calls,
    shape_system,
    with_decoded_arguments,
    would_lose_text,
)
from thinkgate.server.inputs.images import ImageInput
from thinkgate.server.inputs.request import Conversation
from thinkgate.server.inputs.template_caps import THINKING_SWITCHES, Probe, TemplateCaps, turn
from thinkgate.server.inputs.tool_prompt import present_tools


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    """With the marks of `ControlTokens`, if the template was given one."""
    phase: Phase
    continues_text: bool = False
    thinking_off: bool = False
    """The request switched thinking off, whether or not the template has a switch."""
    images: tuple[ImageInput, ...] = ()
    """One for each placeholder in the text."""


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        source: str,
        reasoning: ReasoningFormat | None,
        calls: CallFormat,
        defaults: Mapping[str, Any],
        control_tokens: ControlTokens | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._reasoning = reasoning
        self._calls = calls
        self._defaults = defaults
        self._control_tokens = control_tokens
        # The variables travel as keyword arguments, beside the renderer's own options.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self._check_variables(defaults)
        # The templates of vision models take content as a list of parts, and skip a string.
        self._needs_parts = False
        probe, parts = Probe(self.apply), {"role": "user", "content": [{"type": "text", "text": "Zq1"}]}
        self._needs_parts = not probe.shows("Zq1", turn("user", "Zq1")) and probe.shows("Zq1", parts)
        caps = TemplateCaps.probe(self.apply, calls.result_role)
        # Its own way of showing tools would teach the model a format that the grammar does not know.
        self._caps = replace(caps, shows_tools=False) if calls is DESCRIBED else caps

    def render(self, conversation: Conversation) -> RenderedPrompt:
        """A history that the template objects to is tried again: in strict turns, then with tools as text."""
        try:
            return self._render(conversation, self._caps, strict_turns=False)
        except RecursionError:
            message = "A tool's schema or an earlier call's arguments are nested too deeply to be shown."
            raise ApiError(message, conversation.param, code="json_too_deep") from None
        except ApiError as error:
            strict = replace(self._caps, has_later_system=False)
            for caps in (
                (strict, replace(strict, shows_tools=False)) if error.code == "template_error" else ()
            ):
                with suppress(ApiError, RecursionError):
                    return self._render(conversation, caps, strict_turns=True)
            error.param = error.param or conversation.param
            raise

    def _render(self, conversation: Conversation, caps: TemplateCaps, strict_turns: bool) -> RenderedPrompt:
        messages = in_call_order(conversation.messages)
        tools = [tool.for_template() for tool in conversation.tools if tool.listed]
        if conversation.continue_final_message:
            _check_continued(messages)
        if not (caps.shows_tools and caps.shows_calls and caps.arguments_as_text):
            messages = [with_decoded_arguments(message) for message in messages]
        if self._control_tokens:
            escaper = self._control_tokens.escaper()
            messages, tools = [self._escaped(escaper, message) for message in messages], escaper.escape(tools)
            conversation = replace(conversation, variables=escaper.escape(dict(conversation.variables)))
        variables, thinking = self._variables(conversation)
        messages, variables["tools"] = present_tools(caps, self._calls, messages, tools)
        messages = shape_system(caps, messages)
        if strict_turns or would_lose_text(caps, messages, bool(variables["tools"])):
            messages = alternate(messages)
        messages = shape_calls(caps, messages)
        if conversation.images and self._shows_images:
            messages = [conversation.images.as_parts(message) for message in messages]
        if conversation.continue_final_message:
            return self._continue(messages, variables, thinking)
        return self._begin(messages, variables, thinking, conversation.add_generation_prompt)

    def _escaped(self, escaper: Escaper, message: Json) -> Json:
        """An assistant's content may hold its thinking, between markers that templates look for."""
        form = self._reasoning if message["role"] == "assistant" else None
        markers = [*form.answer_headers, form.start.rstrip(), form.end] if form else []
        escaped: Json = escaper.escape(message | {"content": ""})
        return escaped | {"content": escaper.escape_text(message["content"], markers)}

    def _begin(
        self, messages: list[Json], variables: Json, thinking: bool | None, header: bool
    ) -> RenderedPrompt:
        text, form = self.apply(messages, variables | {"add_generation_prompt": header}), self._reasoning
        # With no header, the prompt may end in the user's own text, whose markers mean nothing.
        phase = first_phase(form, text if header else "")
        if form and form.opened_by_server and header and phase is Phase.UNDECIDED:
            text, phase = (text, Phase.ANSWER) if thinking is False else (text + form.start, Phase.REASONING)
        return RenderedPrompt(text, phase, thinking_off=thinking is False)

    def _continue(self, messages: list[Json], variables: Json, thinking: bool | None) -> RenderedPrompt:
        *earlier, last = messages
        form, begun = self._reasoning, last["content"]
        if form and not begun and last.get("reasoning"):
            begun = f"{form.start.rstrip()}\n{last['reasoning'].lstrip()}"
        if not begun:
            return self._begin(earlier, variables, thinking, header=True)
        if not (form and begun.lstrip().startswith(form.start.rstrip())):
            continuing = {"add_generation_prompt": False, "continue_final_message": True}
            text = self.apply(messages, variables | continuing)
            return RenderedPrompt(text, Phase.ANSWER, continues_text=True)
        # Templates close or drop the thinking that they find in a message, so this turn goes in as written.
        header = self._begin(earlier, variables | dict.fromkeys(THINKING_SWITCHES, True), True, header=True)
        opened = header.phase is Phase.REASONING
        before = header.text.rpartition(form.start.rstrip())[0] if opened else header.text
        phase = continued_phase(form, begun)
        mid_text = phase is Phase.REASONING or first_phase(form, begun) is not Phase.ANSWER
        return RenderedPrompt(before + begun.lstrip(), phase, mid_text, thinking is False)

    def _variables(self, conversation: Conversation) -> tuple[Json, bool | None]:
        """The template's variables, and whether to think: the request's switches, its effort, the defaults."""
        self._check_variables(conversation.variables)
        variables = {**self._defaults, **conversation.variables}
        # In Jinja, `self` is the template, so no template can read a variable of that name.
        variables.pop("self", None)
        effort = conversation.effort
        switches = [
            _own_switch(conversation),
            *(self._defaults.get(name) for name in THINKING_SWITCHES),
            conversation.thinking_by_default,
        ]
        thinking = next((switch for switch in switches if switch is not None), None)
        if thinking is None:
            return variables, None
        variables |= dict.fromkeys(THINKING_SWITCHES, thinking)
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
            if name in THINKING_SWITCHES and not isinstance(value, bool | None):
                raise ApiError(f"{param} must be true or false, not {value!r}.", param)

    @cached_property
    def _shows_images(self) -> bool:
        """Whether the template writes something of its own for an image part."""
        text = {"type": "text", "text": "Zq1"}
        with suppress(ApiError):
            without, beside = (
                self.apply([{"role": "user", "content": parts}], self._defaults)
                for parts in ([text], [text, {"type": "image"}])
            )
            return beside != without and "'type'" not in beside
        return False

    def apply(self, messages: list[Json], variables: Mapping[str, Any]) -> str:
        """Runs the template on messages as they are."""
        if self._needs_parts:
            messages = [
                each
                if isinstance(each["content"], list)
                else each | {"content": [{"type": "text", "text": each["content"]}]}
                for each in messages
            ]
        options = {"chat_template": self._source, "tokenize": False, "add_generation_prompt": True}
        try:
            text: str = self._tokenizer.apply_chat_template(messages, **{**options, **variables})
        except TemplateSyntaxError as error:
            reason = f"line {error.lineno}: {first_line(error).rstrip('.')}"
            raise StartupError(f"The chat template is not valid Jinja ({reason}).") from None
        except Exception as error:
            # A template is a program, and it refuses input with whatever exception its code runs into.
            message = f"The model's chat template refused this conversation: {unescape(first_line(error))}"
            raise ApiError(message, code="template_error") from None
        return text


def asks_to_think(conversation: Conversation) -> bool:
    """Whether the request itself, and not a default, switches thinking on."""
    return _own_switch(conversation) is True


def _own_switch(conversation: Conversation) -> bool | None:
    switches = [
        *(conversation.variables.get(name) for name in THINKING_SWITCHES),
        conversation.thinking,
        None if conversation.effort is None else conversation.effort != "none",
    ]
    return next((switch for switch in switches if switch is not None), None)


def _check_continued(messages: list[Json]) -> None:
    *earlier, last = messages
    if last["role"] != "assistant" or last.get("tool_calls") or not earlier:
        message = "continue_final_message needs a last message from the assistant, with no tool calls."
        raise ApiError(message, "continue_final_message")
