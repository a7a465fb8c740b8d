"""What one chat template can show, and in what shape it wants it.

Templates differ, and the worst drop what they do not expect without a word. So each renders a few small
conversations at start-up, and its capabilities are read from what comes out. Its source is never searched.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from thinkgate.reasoning.budget import EFFORT_BUDGETS
from thinkgate.server.errors import ApiError, Json

Render = Callable[[list[Json], Mapping[str, Any]], str]
"""From messages and variables to a prompt. Raises ApiError if the template refuses them."""

SHORT_ID_LENGTH = 9
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
# Templates disagree on the name, so whichever a client sets, both are.
THINKING_SWITCHES = ("enable_thinking", "thinking")

_EFFORTS = tuple(EFFORT_BUDGETS)
_USUAL_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True)
class TemplateCaps:
    has_system: bool
    has_later_system: bool
    """It shows one where it stands in the conversation."""
    needs_user: bool
    """Without a user's turn it fails, or drops the system message."""
    shows_tools: bool
    tools_need_user: bool
    """It shows them with a user's turn."""
    paraphrases_schemas: bool
    """It reads a tool's schema keyword by keyword, and so follows no `$ref`."""
    needs_text_defaults: bool
    needs_descriptions: bool
    shows_calls: bool
    shows_results: bool
    shows_lone_results: bool
    """Those whose call was trimmed from the history."""
    has_result_role: bool
    """It shows a turn in the role under which the call format reports results."""
    arguments_as_text: bool
    several_calls: bool
    """In one message."""
    content_beside_calls: bool
    reasoning_beside_content: bool
    """In a message that also has calls."""
    needs_short_ids: bool
    """Of nine letters and digits, as Mistral's."""
    efforts: tuple[str, ...]
    """The values of `reasoning_effort` that it knows."""

    @classmethod
    def probe(cls, render: Render, result_role: str = "user") -> TemplateCaps:
        probe = Probe(render)
        shows, user, answer = probe.shows, turn("user", "Hello."), turn("assistant", "Zq3")
        system, later = turn("system", "Zq1"), turn("system", "Zq2")
        plain = _tool({"properties": {"a": {"type": "string"}}})
        referring = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": ["Zq1"]}}}
        defaulted = {"properties": {"a": {"type": "integer", "enum": [1], "default": 1}}}
        undescribed = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
        beside = {"content": "Zq4", **dict.fromkeys(REASONING_KEYS, "Hm.")}
        return cls(
            has_system=shows("Zq1", system, user),
            has_later_system=shows("Zq1 Zq3 Zq2", system, user, answer, later, user),
            needs_user=not shows("Zq1", system),
            shows_tools=shows("Zq0", user, tools=[plain]),
            tools_need_user=not shows("Zq0", system, tools=[plain]),
            paraphrases_schemas=not shows("#/$defs/A Zq1", user, tools=[_tool(referring)]),
            needs_text_defaults=not shows("", user, tools=[_tool(defaulted)]),
            needs_descriptions=not shows("", user, tools=[undescribed]),
            shows_calls=shows("Zq1 Zq8", user, *probe.calling(["Zq1"])),
            shows_results=shows("Zq9", user, *probe.calling(["Zq1"])),
            shows_lone_results=shows("Zq9", user, probe.calling(["Zq1"])[1]),
            has_result_role=shows("Zq1", user, answer, turn(result_role, "Zq1")),
            arguments_as_text=probe.arguments_as_text,
            several_calls=shows("Zq1 Zq2", user, *probe.calling(["Zq1", "Zq2"])),
            content_beside_calls=shows("Zq4", user, *probe.calling(["Zq1"], {"content": "Zq4"})),
            reasoning_beside_content=shows("Zq1", user, *probe.calling(["Zq1"], beside)),
            needs_short_ids=shows("Zq1", user, *probe.calling(["Zq1"]))
            and not shows("Zq1", user, *probe.calling(["Zq1"], id_length=20)),
            efforts=_known_efforts(probe),
        )

    def nearest_effort(self, wanted: str) -> str | None:
        """Some thinking never becomes none."""
        known = [name for name in self.efforts if name != "none" or wanted == "none"]
        return min(known, key=lambda name: abs(_EFFORTS.index(name) - _EFFORTS.index(wanted)), default=None)


class Probe:
    """Renders small conversations, whose texts are marks such as Zq1 that no template writes itself."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.arguments_as_text = False
        self.arguments_as_text = not self.shows("Zq1 Zq8", turn("user", "Hello."), *self.calling(["Zq1"]))

    def text(self, *messages: Json, **variables: Any) -> str | None:
        """None if the template refuses."""
        try:
            return self._render(list(messages), variables)
        except ApiError:
            return None

    def shows(self, marks: str, *messages: Json, **variables: Any) -> bool:
        """Whether the prompt has `marks`, in their order."""
        rest = self.text(*messages, **variables)
        for mark in marks.split():
            rest = rest.partition(mark)[2] if rest and mark in rest else None
        return rest is not None

    def calling(
        self, names: list[str], fields: Json | None = None, id_length: int = SHORT_ID_LENGTH
    ) -> list[Json]:
        """An assistant's calls, each with the argument Zq8, and their results, each Zq9."""
        arguments = '{"a": "Zq8"}' if self.arguments_as_text else {"a": "Zq8"}
        ids = [str(index).zfill(id_length) for index in range(len(names))]
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name in zip(ids, names, strict=True)
        ]
        results = [turn("tool", "Zq9") | {"tool_call_id": call_id} for call_id in ids]
        return [turn("assistant", "") | (fields or {}) | {"tool_calls": calls}, *results]


def turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _tool(schema: Json) -> Json:
    function = {"name": "Zq0", "description": "A tool.", "parameters": {"type": "object", **schema}}
    return {"type": "function", "function": function}


def _known_efforts(probe: Probe) -> tuple[str, ...]:
    """An effort that no template knows tells those that check, those that echo and those that fall back."""

    def text(effort: str) -> str | None:
        switches = dict.fromkeys(THINKING_SWITCHES, True)
        return probe.text(turn("user", "Hello."), reasoning_effort=effort, **switches)

    unknown = text("Zq1")
    accepted = {name: prompt for name in _EFFORTS if (prompt := text(name)) is not None}
    if unknown is None:
        return tuple(accepted)
    if "zq1" in unknown.lower():
        return _USUAL_EFFORTS
    if set(accepted.values()) <= {unknown}:
        return ()
    return tuple(
        name
        for name, prompt in accepted.items()
        if name in _USUAL_EFFORTS or prompt != unknown or name in prompt.lower()
    )
