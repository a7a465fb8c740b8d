"""The tool call parser's CPU time for each four-byte token: `python -m benchmarks.call_parser`.

It should not grow with the length of the text or of an argument.
"""

from __future__ import annotations

import time

from thinkgate.grammar.constraints import Tool, ToolUse
from thinkgate.grammar.tools import CALL_FORMATS, CallParser
from thinkgate.server.inputs.tool_prompt import write_calls

LENGTHS = (2_000, 64_000)


def microseconds_a_token(use: ToolUse, data: bytes) -> float:
    parser, start = CallParser(use), time.process_time()
    for at in range(0, len(data), 4):
        parser.feed(data[at : at + 4])
    return 1e6 * (time.process_time() - start) / (len(data) / 4)


def main() -> None:
    tool = Tool("write", '{"type": "object", "properties": {"text": {"type": "string"}}}')
    print(f"{'µs a token':14}", *(f"{f'{kind} {n}':>15}" for kind in ("text", "argument") for n in LENGTHS))
    for form in CALL_FORMATS:
        texts = ['a <b "c"\n</d ' * (tokens * 4 // 13) for tokens in LENGTHS]
        answers = texts + [write_calls(form, [("write", {"text": text})]) for text in texts]
        use = ToolUse(form.name, (tool,))
        print(f"{form.name:14}", *(f"{microseconds_a_token(use, a.encode()):15.1f}" for a in answers))


if __name__ == "__main__":
    main()
