"""An inference server for reasoning models: free thinking, then JSON or a tool call that a program can trust."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["LLM", "Chunk", "Error", "Reply", "ToolCall"]

if TYPE_CHECKING:
    from thinkgate.server.llm import LLM, Chunk, Error, Reply, ToolCall
else:

    def __getattr__(name: str) -> object:
        """The Python API loads on first use, since the command and the engine's processes import this too."""
        if name not in __all__:
            raise AttributeError(f"module 'thinkgate' has no attribute {name!r}")
        return getattr(import_module("thinkgate.server.llm"), name)

    def __dir__() -> list[str]:
        return __all__
