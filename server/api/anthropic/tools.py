"""The tools of a Messages request, and which of them the conversation has made available so far."""

from __future__ import annotations

from dataclasses import replace

from thinkgate.server.api.tools import Function, described, distinct, is_hosted, unsupported_tool
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.request import ToolDefinition


class ToolSet:
    """A tool with `defer_loading` is neither shown nor callable until a message refers to it."""

    def __init__(self, given: list[Json]) -> None:
        own = [
            (tool, f"tools[{index}]") for index, tool in enumerate(given) if not is_hosted(tool.get("type"))
        ]
        # Nothing could find a deferred tool if the search is Anthropic's own, or if all tools are deferred.
        can_search = not all(tool.get("defer_loading") for tool, _ in own) and not any(
            str(tool.get("type")).startswith("tool_search") for tool in given
        )
        self._deferred = {
            str(tool.get("name")): (tool, where)
            for tool, where in own
            if can_search and tool.get("defer_loading")
        }
        self._definitions = [
            _read(tool, where) for tool, where in own if not (can_search and tool.get("defer_loading"))
        ]
        self.removed: set[str] = set()
        """Tools that may no longer be called. They stay in the prompt, which keeps its prefix."""

    def definitions(self) -> tuple[ToolDefinition, ...]:
        return distinct(self._definitions)

    def load(self, name: str) -> str:
        """Makes a tool available, and returns the text that shows it where it was referred to."""
        return self._add(*self._deferred.pop(name)) if name in self._deferred else name

    def require(self, name: str) -> None:
        """Lists a tool that is called or chosen although no message has referred to it."""
        if name in self._deferred:
            self._definitions.append(_read(*self._deferred.pop(name)))

    def change(self, block: Json, where: str) -> str:
        """Follows a `tool_addition` or `tool_removal` block, and returns its text."""
        match block:
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                self.removed.add(name)
                return f"This tool is no longer available: {name}"
            case {"tool": {"type": "tool_reference", "name": str(name)}}:
                text = self.load(name)
            case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                text = self._add(tool, f"{where}.tool.definition")
            case _:
                raise ApiError(
                    f"{where}.tool must be a tool_reference or a tool_definition.", f"{where}.tool"
                )
        self.removed.discard(name)
        return f"This tool is now available: {text}"

    def _add(self, tool: Json, where: str) -> str:
        # Templates explain the format of calls only with a list of tools, so the first tool is always listed.
        self._definitions.append(replace(_read(tool, where), listed=not self._definitions))
        return described(self._definitions[-1])


def _read(tool: Json, where: str) -> ToolDefinition:
    if tool.get("type") not in (None, "custom"):
        raise unsupported_tool(tool, where)
    return Function.read(tool, where).definition(where)
