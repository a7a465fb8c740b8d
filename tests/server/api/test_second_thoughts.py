"""What each route says of a value that the mask overruled. The model wants an age of 7."""

import pytest

from tests.support.serving import chat, events

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "maximum": 5}},
    "required": ["name", "age"],
}
FORMAT = {"type": "json_schema", "name": "hero", "schema": SCHEMA}
CHAT = chat("A hero.", response_format={"type": "json_schema", "json_schema": FORMAT}, show_schema=False)
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "A hero.", "text": {"format": FORMAT}},
    "/v1/messages": {
        "messages": CHAT["messages"],
        "max_tokens": 200,
        "thinking": {"type": "adaptive"},
        "output_config": {"format": FORMAT},
    },
}
OVERRULED = [{"path": "/age", "wanted": "7", "call": None}]


def ending(client, path, **fields):
    reply = client.post(path, json=BODIES[path] | fields).raise_for_status().json()
    return reply.get("choices", [reply])[0]


@pytest.mark.parametrize("path", BODIES)
def test_every_route_lists_the_value(reciting, path):
    reply = ending(reciting, path, second_thoughts=False)
    assert (reply["overruled"], reply["second_thoughts"]) == (OVERRULED, 0)


@pytest.mark.parametrize("path", BODIES)
def test_every_route_sets_the_second_thought_apart(reciting, path):
    reply = ending(reciting, path)
    assert reply["second_thoughts"] == 1
    assert reply.pop("second_reasoning").startswith('Wait, I was about to write "7" for "age"')
    assert "A fox 🦊." in str(reply) and "Wait" not in str(reply)


def test_a_second_thought_is_hidden_with_the_reasoning(reciting):
    reply = ending(reciting, "/v1/chat/completions", include_reasoning=False)
    assert (reply["second_thoughts"], reply["second_reasoning"]) == (1, None)


def test_a_stream_lists_the_value_without_thinking_again(reciting):
    (last,) = events(reciting.post("/v1/chat/completions", json=CHAT | {"stream": True}))[-1]["choices"]
    assert (last["overruled"], last["second_thoughts"], last["second_reasoning"]) == (OVERRULED, 0, None)
