import json
import random

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.serving import CITY, engine_request, events, prompt_of
from thinkgate.grammar.constraints import Ebnf, Regex
from thinkgate.server.api.custom_tools import CustomInput
from thinkgate.server.api.responses import request as responses

PATCH = {"type": "custom", "name": "patch"}
LARK = {
    "type": "grammar",
    "syntax": "lark",
    "definition": 'start: "+" LINE LF LINE\nLINE: /.{1,3}/\n%import common.LF',
}
TOOLS = [
    {"type": "web_search"},
    {"type": "namespace", "name": "fs", "description": "Files", "tools": [PATCH | {"format": LARK}]},
]
FLAT_WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}


@pytest.mark.parametrize("tool_stream", [False, True])
def test_a_custom_tool_in_a_namespace_is_called_as_the_client_knows_it(reciting, tool_stream):
    body = {"input": "Patch it.", "tools": TOOLS, "temperature": 0, "tool_stream": tool_stream}
    whole = reciting.post("/v1/responses", json=body).json()["output"][-1]
    stream = events(reciting.post("/v1/responses", json=body | {"stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    expected = {"type": "custom_tool_call", "namespace": "fs", "name": "patch", "input": '+é\n"🦊"'}
    assert whole.items() >= expected.items() <= stream[-1]["response"]["output"][-1].items()
    deltas = [event["delta"] for event in stream if event["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == expected["input"] and (tool_stream or len(deltas) == 1)


def test_a_streamed_call_that_is_cut_is_never_done(reciting):
    body = {"input": "Oslo?", "tools": [FLAT_WEATHER], "max_output_tokens": 52, "thinking_token_budget": 20}
    body["reasoning_budget_message"] = ""
    stream = events(reciting.post("/v1/responses", json=body | {"stream": True, "tool_stream": True}))
    call = stream[-1]["response"]["output"][-1]
    assert (stream[-1]["type"], call["type"], call["status"]) == (
        "response.incomplete",
        "function_call",
        "incomplete",
    )
    assert "response.function_call_arguments.done" not in [event["type"] for event in stream]


def test_a_custom_tools_grammar_is_enforced_and_can_be_chosen(model):
    for syntax, grammar in (("regex", Regex("a+")), ("lark", Ebnf("a+"))):
        custom = PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": "a+"}}
        body = {"input": "a", "tools": [FLAT_WEATHER, custom], "tool_choice": PATCH}
        (tool,) = engine_request(model, body, responses).constraint.tools
        assert (tool.name, tool.input_grammar) == ("patch", grammar)


def test_earlier_custom_calls_are_shown_and_hosted_ones_skipped(model):
    items = [
        {"role": "user", "content": "Go."},
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "custom_tool_call", "call_id": "c", "namespace": "fs", "name": "patch", "input": "+a"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "Applied."},
    ]
    prompt = prompt_of(model, {"input": items, "tools": TOOLS}, responses)
    assert "tools\nfs__patch<" in prompt and "tool\nApplied.<" in prompt
    assert '{"name": "fs__patch", "arguments": {"input": "+a"}}' in prompt


def test_tools_that_an_input_item_adds_can_be_called(model):
    items = [
        {"role": "user", "content": "Go."},
        {"type": "additional_tools", "role": "developer", "tools": TOOLS},
    ]
    use = engine_request(model, {"input": items, "tools": [FLAT_WEATHER]}, responses).constraint
    assert [tool.name for tool in use.tools] == ["weather", "fs__patch"]


def test_a_custom_tools_text_is_the_same_wherever_its_arguments_are_cut():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('a"\\\n:u🦊é}', k=rng.randint(0, 8)))
        arguments, reader = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5), CustomInput()
        cuts = sorted(rng.choices(range(len(arguments)), k=6))
        pieces = [reader.feed(arguments[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(pieces) == text
