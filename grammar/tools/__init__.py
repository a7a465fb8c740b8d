"""Tool calls in each model's own syntax: the formats, their grammars and their parser.

Plain Python: the server imports this package too, so it needs neither torch nor xgrammar.
"""

from thinkgate.grammar.tools.formats import CALL_FORMATS, CallFormat, detect_call_format, find_call_format
from thinkgate.grammar.tools.parser import (
    ArgumentsDelta,
    Call,
    CallEvent,
    CallParser,
    CallStart,
    Content,
    IncrementalCallParser,
)
from thinkgate.grammar.tools.structural_tag import call_tag

__all__ = [
    "CALL_FORMATS",
    "ArgumentsDelta",
    "Call",
    "CallEvent",
    "CallFormat",
    "CallParser",
    "CallStart",
    "Content",
    "IncrementalCallParser",
    "call_tag",
    "detect_call_format",
    "find_call_format",
]
