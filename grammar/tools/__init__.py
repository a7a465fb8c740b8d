"""Tool calls in each model's own spelling: the formats, their grammars, their parser and their prompts.

Plain Python: the server imports this package too, so it needs neither torch nor xgrammar.
"""

from thinkgate.grammar.tools.formats import CALL_FORMATS, CallFormat, detect_call_format, find_call_format
from thinkgate.grammar.tools.parser import Call, CallParser, Content
from thinkgate.grammar.tools.structural_tag import call_tag

__all__ = [
    "CALL_FORMATS",
    "Call",
    "CallFormat",
    "CallParser",
    "Content",
    "call_tag",
    "detect_call_format",
    "find_call_format",
]
