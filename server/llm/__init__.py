"""The Python API. These names are public, as `thinkgate.LLM` and so on; docs/python.md describes them."""

from thinkgate.server.llm.llm import LLM
from thinkgate.server.llm.reply import Chunk, Error, Reply, ToolCall

__all__ = ["LLM", "Chunk", "Error", "Reply", "ToolCall"]
