"""Published chat templates, and calls that are awkward to write in any format."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from thinkgate.grammar.constraints import Tool, ToolUse
from thinkgate.grammar.tools import Call, CallParser, Content
from thinkgate.server.inputs.templates import BUILT_IN, built_in_template

NOTE = {
    "type": "object",
    "$defs": {"Size": {"enum": ["small", "large"]}},
    "properties": {
        "count": {"type": "integer"},
        "nested": {
            "type": "object",
            "properties": {"items": {"type": "array", "items": {"type": ["string", "boolean"]}}},
            "required": ["items"],
            "additionalProperties": False,
        },
        "size": {"$ref": "#/$defs/Size"},
        "text": {"type": "string"},
        "zip": {"type": "string"},
    },
    "required": ["text"],
    "additionalProperties": False,
}
EMPTY = {"type": "object", "properties": {}, "additionalProperties": False}
# One name begins the other, and some formats write nothing between a name and its arguments.
SCHEMAS = {"note": NOTE, "note_nothing": EMPTY}
OPENAI_TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"About {name}", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]


def use_of(form, schemas=SCHEMAS, **options):
    return ToolUse(form.name, tuple(Tool(name, json.dumps(s)) for name, s in schemas.items()), **options)


def awkward_calls(form):
    """The format's own opening and closing tags stand inside strings."""
    text = f'a "b" \\ }} é😀 {form.tail}{form.end} {form.opener} </think>\nc'
    values = {"count": -3, "nested": {"items": [text, True]}, "size": "large", "text": text, "zip": "12345"}
    calls = [("note", values), ("note_nothing", {})]
    return calls[:1] if form.separator is None else calls


def parse(use, chunks, cut=False):
    """(content, [(name, arguments)], error)"""
    parser = CallParser(use)
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(cut)
    content = b"".join(event.data for event in events if isinstance(event, Content))
    calls = [(event.name, json.loads(event.arguments)) for event in events if isinstance(event, Call)]
    return content, calls, parser.error


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


@cache
def template(name):
    """One of ours, or of those that the `trl` package collects. Importing that would load torch."""
    if name in BUILT_IN:
        return built_in_template(name, SimpleNamespace(has_dspark=False, extra_text=lambda file: ""))
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def render(source, messages, tools=None, prompt=True, **switches):
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = {"bos_token": "", "eos_token": "<|im_end|>", **switches}
    rendered, _ = render_jinja_template(
        [messages], tools=tools, chat_template=source, add_generation_prompt=prompt, **variables
    )
    return rendered[0]


def assistant_turn(calls, encode=lambda values: values):
    listed = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": encode(values)}}
        for n, (name, values) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}
