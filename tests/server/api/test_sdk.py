"""The openai SDK is the oracle for the wire: its helpers rebuild replies, and its types check every event."""

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.serving import CITY, WEATHER, chat, events

FLAT_WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}


class Hero(BaseModel):
    name: str
    age: int


@pytest.fixture
def sdk(reciting):
    with openai.OpenAI(
        base_url=str(reciting.base_url.join("/v1")), api_key="unused", max_retries=0
    ) as client:
        yield client


def test_parse_and_stream_give_the_object(sdk):
    request = chat("A hero.", model="tiny", response_format=Hero)
    with sdk.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (sdk.chat.completions.parse(**request), streamed):
        assert reply.choices[0].message.parsed == Hero(name="Zoë 🦊", age=7)
        assert reply.choices[0].message.reasoning == "A fox 🦊."


def test_streamed_calls_go_back_as_they_came(sdk):
    request = chat("Oslo?", model="tiny", tools=[WEATHER])
    with sdk.chat.completions.stream(**request) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [call.function.arguments for call in message.tool_calls] == [
        '{"city": "Oslo"}',
        '{"city": "Lima"}',
    ]
    assert len({call.id for call in message.tool_calls}) == 2 and not message.content
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "7 degrees"} for call in message.tool_calls
    ]
    request["messages"] += [message, *results]
    assert sdk.chat.completions.create(**request).choices[0].message.content == "It is cold."


def test_errors_arrive_typed(sdk):
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("other")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 600 tokens") as caught:
        sdk.chat.completions.create(**chat("x" * 700, model="tiny"))
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.LengthFinishReasonError):
        sdk.chat.completions.parse(**chat("A hero.", model="tiny", response_format=Hero, max_tokens=8))
    assert [model.id for model in sdk.models.list()] == ["acme/tiny", "tiny"]


def test_responses_parse_and_stream_give_the_object(sdk):
    request = {"model": "tiny", "input": "A hero.", "text_format": Hero, "temperature": 0}
    with sdk.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for response in (sdk.responses.parse(**request), streamed):
        assert response.output_parsed == Hero(name="Zoë 🦊", age=7)
        assert response.output[0].content[0].text == response.output[0].summary[0].text == "A fox 🦊."


def test_a_response_with_calls_can_be_sent_back_as_input(sdk):
    items, options = [{"role": "user", "content": "Oslo?"}], {"model": "tiny", "tools": [FLAT_WEATHER]}
    output = sdk.responses.create(input=items, **options).output
    assert [item.type for item in output] == ["reasoning", "function_call", "function_call"]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "7 degrees"} for c in output[1:]
    ]
    assert sdk.responses.create(input=[*items, *output, *results], **options).output_text == "It is cold."


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"input": "Count.", "top_logprobs": 1}, "completed"),
        ({"input": "Oslo?", "tools": [FLAT_WEATHER]}, "completed"),
        ({"input": "ponder", "max_output_tokens": 9}, "incomplete"),
    ],
)
def test_response_events_have_the_sdks_types_and_end_in_the_whole_response(reciting, fields, status):
    def contents(response):
        return [{key: item[key] for key in item.keys() - {"id", "call_id"}} for item in response["output"]]

    whole = reciting.post("/v1/responses", json=fields).json()
    stream = events(reciting.post("/v1/responses", json=fields | {"stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    assert Response.model_validate(whole).status == status and stream[-1]["type"] == f"response.{status}"
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    assert contents(stream[-1]["response"]) == contents(whole)
    for index, item in enumerate(whole["output"]):
        deltas = [e for e in stream if "delta" in e and e["output_index"] == index]
        assert "".join(event["delta"] for event in deltas) == (
            item.get("arguments") or item["content"][0]["text"]
        )


def test_a_whole_chat_reply_has_the_sdks_type(reciting):
    reply = reciting.post("/v1/chat/completions", json=chat("Oslo?", tools=[WEATHER], logprobs=True)).json()
    (choice,) = ChatCompletion.model_validate(reply).choices
    assert choice.finish_reason == "tool_calls"
    assert len(choice.logprobs.content) == reply["usage"]["completion_tokens"]
