"""What agents on the Responses API rely on as their history grows."""

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.serving import CITY, engine_request, events, prompt_of
from thinkgate.server.api.responses import request as route
from thinkgate.server.errors import ApiError

PATH = "/v1/responses"
FLAT_WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
SEARCH = {"type": "tool_search", "execution": "client"}
ASKED = {"role": "user", "content": "Oslo?"}


def test_encrypted_content_alone_brings_the_reasoning_back(reciting):
    item = reciting.post(PATH, json={"input": "Count."}).json()["output"][0]
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": item["encrypted_content"]}
    bodies = [{"input": [ASKED, *kept, ASKED]} for kept in ([item], [sealed], [])]
    whole, alone, without = (reciting.post(f"{PATH}/input_tokens", json=body).json() for body in bodies)
    assert whole == alone and alone["input_tokens"] > without["input_tokens"]
    assert whole["input_tokens"] == reciting.post(PATH, json=bodies[0]).json()["usage"]["input_tokens"]


@pytest.mark.parametrize("given", ["x" * 700, [ASKED] * 700])
def test_an_overflow_fails_a_stream_with_its_own_code_and_is_otherwise_a_400(reciting, given):
    last = events(reciting.post(PATH, json={"input": given, "stream": True}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert reciting.post(PATH, json={"input": given}).status_code == 400
    sdk = openai.OpenAI(base_url=str(reciting.base_url.join("/v1")), api_key="unused")
    with sdk, pytest.raises(openai.APIError, match="maximum context length"):
        list(sdk.responses.create(model="tiny", input=given, stream=True))


def exchange(number):
    call = {"type": "function_call", "call_id": f"c{number}", "name": "weather", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": f"c{number}", "output": f"[result {number}]"}]


def test_truncation_drops_the_oldest_turns_and_keeps_its_cut_for_a_while(model):
    items, starts = [], []
    for number in range(24):
        asked = [{"role": "user", "content": f"[question {number}]"}] if number < 10 else []
        items += [*asked, *exchange(number)]
        body = {"input": items, "instructions": "Be brief.", "max_output_tokens": 200, "truncation": "auto"}
        prompt = prompt_of(model, body, route)
        assert engine_request(model, body, route).max_tokens == 200
        assert all(
            text in prompt for text in ("Be brief.", f"[question {min(number, 9)}]", f"[result {number}]")
        )
        kept = [n for n in range(number + 1) if f"[result {n}]" in prompt]
        assert kept == list(range(kept[0], number + 1)) and prompt.count("<tool_call>") == len(kept)
        starts.append(kept[0])
    assert starts[:4] == [0] * 4 and 2 < len(set(starts)) < 14
    with pytest.raises(ApiError, match="too long"):
        engine_request(model, {"input": "x" * 1000, "truncation": "auto"}, route)


@pytest.mark.parametrize("tool_stream", [False, True])
def test_a_search_that_the_client_runs_is_called(reciting, tool_stream):
    parameters = {"type": "object", "properties": {"query": {"const": "rain"}}, "required": ["query"]}
    tools = [SEARCH | {"parameters": parameters | {"additionalProperties": False}}]
    body = {"input": "Oslo?", "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    stream = events(reciting.post(PATH, json=body | {"stream": True, "tool_stream": tool_stream}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    expected = {"type": "tool_search_call", "execution": "client", "arguments": {"query": "rain"}}
    assert stream[-1]["response"]["output"][-1].items() >= expected.items()


def test_a_deferred_tool_waits_for_a_search_only_if_the_client_runs_one(model):
    def offered(search, *items):
        body = {"input": [ASKED, *items], "tools": [search, FLAT_WEATHER | {"defer_loading": True}]}
        return prompt_of(model, body, route), [
            tool.name for tool in engine_request(model, body, route).constraint.tools
        ]

    call = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "rain"}}
    found = {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [FLAT_WEATHER]}
    before, names = offered(SEARCH)
    assert "weather" not in before and names == ["tool_search"]
    after, names = offered(SEARCH, call, found)
    assert after.startswith(before) and '"rain"' in after and 'tool\n{"name": "weather"' in after
    assert names == ["tool_search", "weather"]
    assert offered({"type": "tool_search"})[1] == ["weather"]
