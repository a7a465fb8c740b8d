"""The anthropic SDK is the oracle for /v1/messages: it rebuilds streams, and its types check every event."""

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.canned import Canned
from tests.support.scripted import Recital
from tests.support.serving import (
    CITY,
    REPLIES,
    WEATHER,
    chat,
    engine_request,
    events,
    load_model,
    prompt_of,
    serve_in_thread,
)
from thinkgate.reasoning.formats import Phase
from thinkgate.server.api.anthropic import request as route

THINKING = {"type": "enabled", "budget_tokens": 100}
TOOLS = [{"name": "weather", "input_schema": CITY}, {"type": "web_search_20250305", "name": "web_search"}]


class Hero(BaseModel):
    name: str
    age: int


def connect(client, **options):
    return anthropic.Anthropic(
        base_url=str(client.base_url), max_retries=0, **options or {"api_key": "unused"}
    )


@pytest.fixture(scope="module")
def sdk(reciting):
    with connect(reciting) as client:
        yield client


def request(prompt, **fields):
    messages = [{"role": "user", "content": prompt}]
    return {"model": "tiny", "messages": messages, "max_tokens": 200, "thinking": THINKING, **fields}


@pytest.mark.parametrize(
    ("fields", "kinds", "reason"),
    [
        (request("Count."), ["thinking", "text"], "end_turn"),
        (request("Count.", stop_sequences=["x", "three"]), ["thinking", "text"], "stop_sequence"),
        (request("Count.", thinking=THINKING | {"display": "omitted"}), ["thinking", "text"], "end_turn"),
        (request("Count.", max_tokens=5), ["thinking"], "max_tokens"),
        (request("Oslo?", tools=TOOLS), ["thinking", "tool_use", "tool_use"], "tool_use"),
        (
            request("Oslo?", tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}),
            ["thinking", "tool_use"],
            "tool_use",
        ),
        (request("ponder" + "." * 560), ["thinking"], "model_context_window_exceeded"),
    ],
)
def test_a_stream_rebuilt_equals_the_whole_message(reciting, sdk, fields, kinds, reason):
    def contents(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    whole = Message.model_validate(reciting.post("/v1/messages", json=fields).json())
    with sdk.messages.stream(**fields) as stream:
        assert contents(stream.get_final_message()) == contents(whole)
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, reason)
    assert whole.stop_sequence == ("three" if reason == "stop_sequence" else None)


def test_events_have_the_sdks_types_and_arguments_come_in_pieces(reciting):
    stream = events(reciting.post("/v1/messages", json=request("Oslo?", tools=TOOLS, stream=True)))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(stream)
    kinds = [event["type"] for event in stream if event["type"] != "content_block_delta"]
    assert kinds == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        "message_delta",
        "message_stop",
    ]
    assert sum("partial_json" in event.get("delta", ()) for event in stream) > 2


def test_structured_output_is_parsed(sdk):
    assert sdk.messages.parse(**request("A hero."), output_format=Hero).parsed_output == Hero(
        name="Zoë 🦊", age=7
    )


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_second_turn_shows_the_first_turns_thinking_and_finds_it_cached(sdk, model, display):
    def turn(number):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"},
            {"type": "text", "text": display * 9},
        ]
        return fields | {"system": system}

    fields = request("Oslo?", tools=TOOLS, thinking=THINKING | {"display": display})
    first = sdk.messages.create(**turn(1))
    assert first.content[0].thinking == ("Look it up." if display == "summarized" else "")
    assert [block.input for block in first.content[1:]] == [{"city": "Oslo"}, {"city": "Lima"}]
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": "7 degrees"} for use in first.content[1:]
    ]
    fields["messages"] += [
        {"role": "assistant", "content": [block.model_dump() for block in first.content]},
        {"role": "user", "content": results},
    ]
    second = sdk.messages.create(**turn(2))
    assert second.content[-1].text == "It is cold." and "<think>Look it up." in prompt_of(
        model, turn(2), route
    )
    assert second.usage.cache_read_input_tokens > 0.8 * first.usage.input_tokens
    counted = sdk.messages.count_tokens(
        **{key: value for key, value in turn(3).items() if key != "max_tokens"}
    )
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_blocks_give_the_same_prompt_as_chat_messages(model):
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Notes\nRain.\nGo."},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: down\n\nWell?"},
        {"role": "system", "content": "Hurry."},
    ]
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "is_error": True,
        "content": [{"type": "text", "text": "down"}],
    }
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "another server's"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "server_tool_use", "id": "b"},
        {"type": "text", "text": "Wait.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
    ]
    turns = [
        {"role": "user", "content": [document]},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": said},
        {"role": "user", "content": [{"type": "text", "text": "Well?"}, result]},
        {"role": "system", "content": "Hurry."},
    ]
    body = chat(turns, system="x-anthropic-billing-header: cch=1;\nBe brief.", tools=TOOLS, thinking=THINKING)
    assert prompt_of(model, body, route) == prompt_of(model, chat(messages, tools=[WEATHER]))


def using(name, *before):
    return {"role": "assistant", "content": [*before, {"type": "tool_use", "id": "a", "name": name}]}


def answering(content, *after):
    return {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}, *after],
    }


def test_a_note_beside_a_result_opens_no_turn_while_a_thought_would_be_lost(model):
    def roles(*turns):
        prompt = prompt_of(model, chat([*chat()["messages"], *turns]), route)
        return [part.partition("\n")[0] for part in prompt.split("<|im_start|>")[2:-1]]

    noted = answering("1", {"type": "text", "text": "Note."})
    thinking = using("f", {"type": "thinking", "thinking": "Hm."})
    assert roles(thinking, noted, using("f"), noted) == ["assistant", "tool"] * 2
    assert roles(using("f"), noted) == ["assistant", "tool", "user"]


def test_a_deferred_tool_is_shown_where_it_is_found_so_the_prefix_stays(model):
    def offered(turns=(), tools=(), **fields):
        deferred = {"name": "note", "description": "Files a note.", "defer_loading": True}
        body = chat([*chat()["messages"], *turns], tools=[{"name": "find"}, deferred, *tools], **fields)
        return prompt_of(model, body, route), [
            tool.name for tool in engine_request(model, body, route).constraint.tools
        ]

    before, names = offered()
    assert "note" not in before and names == ["find"]
    found = [using("find"), answering([{"type": "tool_reference", "tool_name": "note"}])]
    after, names = offered(found * 2)
    assert after.startswith(before.partition("<think>")[0]) and after.count("Files a note.") == 1
    assert names == ["find", "note"]
    change = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "note"}}
    assert offered([{"role": "system", "content": [change]}])[1] == ["find", "note"]
    assert offered([*found, {"role": "system", "content": [change | {"type": "tool_removal"}]}])[1] == [
        "find"
    ]
    for fields in (
        {"tools": [{"type": "tool_search_tool_regex_20251119"}]},
        {"tool_choice": {"type": "tool", "name": "note"}},
        {"turns": [using("note"), answering("1")]},
    ):
        assert "tools\nfind note<" in offered(**fields)[0]


def test_a_limit_of_zero_fills_the_cache_and_writes_nothing(sdk):
    fields = request("Warm this up. " * 9, max_tokens=0)
    with sdk.messages.stream(**fields) as stream:
        first = stream.get_final_message()
    second = sdk.messages.create(**fields)
    for reply in (first, second):
        assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert second.usage.cache_read_input_tokens > 100 > first.usage.cache_read_input_tokens


def test_the_list_of_models_has_the_sdks_type(reciting, sdk):
    assert [entry.id for entry in sdk.models.list()] == ["acme/tiny", "tiny"]
    assert ModelInfo.model_validate(reciting.get("/v1/models/tiny").json()).max_input_tokens == 600


@pytest.mark.slow
def test_keys_share_no_cached_prefix_unless_they_name_one_salt(folder):
    with serve_in_thread(folder, Recital(REPLIES), "--api-key", "one", "two") as client:

        def is_cached(key, **fields):
            reply = connect(client, api_key=key).messages.create(
                **request("x" * 99, max_tokens=0), extra_body=fields
            )
            return reply.usage.cache_read_input_tokens > 0

        assert [is_cached(key) for key in ("one", "two", "one")] == [False, False, True]
        assert [is_cached(key, cache_salt="team") for key in ("one", "two")] == [False, True]


def test_the_model_thinks_only_if_the_request_or_the_operator_says_so(model, folder):
    def thinks(model, **fields):
        return engine_request(model, chat(**fields), route).first_phase is not Phase.ANSWER

    eager = load_model(folder, "--default-chat-template-kwargs", '{"enable_thinking": true}')
    assert not thinks(model) and not thinks(eager, thinking={"type": "disabled"})
    assert (
        thinks(eager)
        and thinks(model, thinking={"type": "adaptive"})
        and thinks(model, output_config={"effort": "low"})
    )


def test_a_last_message_from_the_assistant_is_continued(model):
    body = chat([*chat()["messages"], {"role": "assistant", "content": "One,"}])
    assert prompt_of(model, body, route).endswith("assistant\nOne,")


def test_errors_have_anthropics_shape(sdk):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 7\d\d tokens > 599 maximum"
    ) as caught:
        sdk.messages.create(**request("x" * 700))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    assert caught.value.request_id
    with pytest.raises(anthropic.NotFoundError) as caught:
        sdk.messages.count_tokens(model="other", messages=request("a")["messages"])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")


def test_the_key_may_come_in_either_header_and_a_lost_engine_is_an_error(folder):
    with serve_in_thread(folder, Canned(), "--api-key", "sesame") as client:
        for options in ({"api_key": "sesame"}, {"auth_token": "sesame"}):
            assert (
                connect(client, **options).messages.create(**request("Hi.")).content[0].text == "Hello there."
            )
        with pytest.raises(anthropic.AuthenticationError) as caught:
            connect(client).messages.create(**request("Hi."))
        assert caught.value.body["type"] == "error"
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(connect(client, api_key="sesame").messages.create(**request("[crash]"), stream=True))


def test_an_overflow_of_more_messages_than_tokens_has_both_figures_too(sdk):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 600 tokens > 599 maximum"):
        sdk.messages.create(**request("x") | {"messages": [{"role": "user", "content": "x"}] * 700})
