import json

import pytest

from tests.support.serving import HERO_FORMAT, WEATHER, chat, events, metric

PATH = "/v1/chat/completions"
TEXT = "One, two, three.\u2028Four."


def ask(client, *prompt, **fields):
    response = client.post(PATH, json=chat(*prompt, **fields))
    assert response.status_code == 200, response.text
    return response.json()


def message(client, *prompt, **fields):
    return ask(client, *prompt, **fields)["choices"][0]["message"]


def test_reasoning_and_the_answer_come_back_apart(reciting):
    reply = ask(reciting, "A hero.", response_format=HERO_FORMAT, model="tiny")
    (choice,) = reply["choices"]
    assert choice["message"]["reasoning"] == "A fox 🦊."
    assert json.loads(choice["message"]["content"]) == {"name": "Zoë 🦊", "age": 7}
    assert (choice["finish_reason"], choice["reasoning_cut"], reply["model"]) == ("stop", False, "acme/tiny")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == len("A fox 🦊.".encode()) + 2


@pytest.mark.parametrize(
    "fields",
    [
        chat("A hero.", response_format=HERO_FORMAT, n=3, logprobs=True, top_logprobs=2),
        chat("A hero.", max_tokens=9),
        chat("Oslo?", tools=[WEATHER]),
        chat("ponder", regex="a{300}", thinking_token_budget=2, logprobs=True, second_thoughts=False),
        chat("Count.", stop=["three", "e.\u2028"]),
        chat("Count.", include_reasoning=False, logprobs=True),
    ],
)
def test_a_stream_joined_equals_the_whole_reply(reciting, fields):
    whole = reciting.post(PATH, json=fields).json()
    *chunks, last = events(
        reciting.post(PATH, json=fields | {"stream": True, "stream_options": {"include_usage": True}})
    )
    assert last["choices"] == [] and last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for expected in whole["choices"]:
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == expected["index"]]
        deltas = [part["delta"] for part in parts]
        for key in ("role", "reasoning", "content"):
            assert "".join(delta.get(key, "") for delta in deltas) == (expected["message"][key] or "")
        calls = [
            (call["index"], call["function"]) for delta in deltas for call in delta.get("tool_calls", ())
        ]
        assert calls == list(
            enumerate(call["function"] for call in expected["message"].get("tool_calls", ()))
        )
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [
            expected["finish_reason"]
        ]
        logprobs = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
        assert logprobs == (expected["logprobs"] or {"content": []})["content"]


def test_a_stream_has_no_chunk_without_choices_unless_asked(reciting):
    assert all(chunk["choices"] for chunk in events(reciting.post(PATH, json=chat(stream=True))))


def test_a_stop_string_ends_the_count_on_its_own_token_wherever_it_falls_in_a_window(reciting):
    details = ask(reciting, return_token_details=True)["choices"][0]["token_details"]
    assert {token["origin"] for token in details} == {"target", "drafted"}
    for end in range(2, 14):
        stop = TEXT[end - 2 : end]
        reply = ask(reciting, stop=stop)
        assert reply["choices"][0]["message"]["content"] == TEXT.partition(stop)[0]
        answer = [
            "".join(t["text"] for t in details[:n] if t["phase"] == "answer") for n in range(len(details))
        ]
        assert reply["usage"]["completion_tokens"] == next(n for n, text in enumerate(answer) if stop in text)


def test_stop_strings_spare_reasoning_constrained_answers_and_calls(reciting):
    assert message(reciting, stop="two") == message(reciting) | {"content": "One, "}
    assert "age" in message(reciting, "A hero.", stop="age", response_format=HERO_FORMAT)["content"]
    assert len(message(reciting, "Oslo?", stop="city", tools=[WEATHER])["tool_calls"]) == 2
    assert message(reciting, stop="two", tools=[WEATHER])["content"] == "One, "


def test_hidden_reasoning_comes_back_in_no_field(reciting):
    shown = ask(reciting)
    hidden = ask(reciting, include_reasoning=False, logprobs=True, return_token_details=True)
    (choice,) = hidden["choices"]
    assert hidden["usage"]["completion_tokens"] == shown["usage"]["completion_tokens"]
    assert choice["message"]["reasoning"] is None
    assert "Say" not in "".join(entry["token"] for entry in choice["logprobs"]["content"])
    assert "Say" not in "".join(token["text"] for token in choice["token_details"])


def test_the_reply_says_why_thinking_ended(reciting):
    for reason, fields in {"budget": {"thinking_token_budget": 30}, "reserve": {"max_tokens": 100}}.items():
        fields |= {"structured_outputs": {"choice": ["yes", "no"]}, "reasoning_budget_message": "Enough."}
        (choice,) = ask(reciting, "ponder", **fields)["choices"]
        assert (choice["reasoning_cut"], choice["reasoning_end_reason"]) == (True, reason)
        assert choice["message"]["reasoning"].endswith("Enough.") and choice["message"]["content"] in (
            "yes",
            "no",
        )
    for prompt, reason in (("Count.", "marker"), ("Quit.", "end_of_turn")):
        (choice,) = ask(reciting, prompt)["choices"]
        assert (choice["reasoning_cut"], choice["reasoning_end_reason"]) == (reason != "marker", reason)
        assert choice["message"]["content"]


def streamed_calls(client, **fields):
    chunks = events(client.post(PATH, json=chat("Oslo?", tools=[WEATHER], stream=True, **fields)))
    choices = [chunk["choices"][0] for chunk in chunks]
    return [call for choice in choices for call in choice["delta"].get("tool_calls", ())], choices[-1]


def test_arguments_come_in_pieces_only_on_request_and_the_name_comes_once(reciting):
    whole, _ = streamed_calls(reciting)
    pieces, last = streamed_calls(reciting, tool_stream=True)
    assert len(whole) == 2 < len(pieces) and last["finish_reason"] == "tool_calls"
    for call in whole:
        first, *rest = (piece for piece in pieces if piece["index"] == call["index"])
        assert first["id"] and first["function"]["name"] == "weather"
        assert all(
            piece.keys() == {"index", "function"} and "name" not in piece["function"] for piece in rest
        )
        assert (
            "".join(piece["function"]["arguments"] for piece in (first, *rest))
            == call["function"]["arguments"]
        )


@pytest.mark.parametrize("tool_stream", [False, True])
def test_a_custom_tool_is_called_with_its_text(reciting, tool_stream):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": r"\+.\n.{3}"}}
    choice = {"type": "custom", "custom": {"name": "fs__patch"}}
    tool = {"type": "custom", "custom": {"name": "fs__patch", "format": grammar}}
    fields = {"tools": [WEATHER, tool], "tool_choice": choice, "tool_stream": tool_stream}
    (call,) = message(reciting, "Patch it.", **fields)["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "fs__patch", "input": '+é\n"🦊"'})
    chunks = events(reciting.post(PATH, json=chat("Patch it.", stream=True, **fields)))
    pieces = [piece for chunk in chunks for piece in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(piece["custom"]["input"] for piece in pieces) == call["custom"]["input"]


def test_a_streamed_call_that_is_cut_ends_in_length(reciting):
    pieces, last = streamed_calls(
        reciting, tool_stream=True, max_tokens=47, thinking_token_budget=20, reasoning_budget_message=""
    )
    text = "".join(piece["function"]["arguments"] for piece in pieces)
    assert last["finish_reason"] == "length" and text and '{"city": "Oslo"'.startswith(text)


def test_the_prompts_ids_stand_where_vllm_has_them_and_match_tokenize(reciting):
    fields = chat("<|im_end|>", tools=[WEATHER], return_token_ids=True)
    ids, whole = (
        reciting.post("/tokenize", json=fields).json()["tokens"],
        reciting.post(PATH, json=fields).json(),
    )
    assert whole["prompt_token_ids"] == whole["choices"][0]["prompt_token_ids"] == ids
    assert events(reciting.post(PATH, json=fields | {"stream": True}))[0]["prompt_token_ids"] == ids


def test_a_cut_call_is_not_presented(reciting):
    (choice,) = ask(reciting, "Oslo?", tools=[WEATHER], max_tokens=30)["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["content"] is None and "tool_calls" not in choice["message"]


def test_a_cache_salt_keeps_prefixes_apart(reciting):
    def cached(salt):
        return ask(reciting, "x" * 100, cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) > 0 for salt in ("a", "a", "b")] == [False, True, False]


@pytest.mark.parametrize("stream", [False, True])
def test_a_constraint_that_does_not_compile_is_a_400_before_any_stream(reciting, stream):
    response = reciting.post(PATH, json=chat(structured_outputs={"regex": "(a"}, stream=stream))
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "structured_outputs.regex"


def test_a_bad_tool_beside_a_good_response_format_is_named_in_the_error(reciting):
    tool = {"type": "function", "function": {"name": "a<b"}}
    response = reciting.post(PATH, json=chat(tools=[tool], response_format=HERO_FORMAT))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools")


def test_metrics_count_what_usage_reports(reciting):
    before = reciting.get("/metrics").text
    usage = ask(reciting, n=2)["usage"]
    after = reciting.get("/metrics").text

    def added(name):
        return metric(after, name) - metric(before, name)

    assert added("prompt_tokens_total") == usage["prompt_tokens"]
    assert added("generation_tokens_total") == usage["completion_tokens"]
    assert added("reasoning_tokens_total") == usage["completion_tokens_details"]["reasoning_tokens"]
    assert added("request_success_total") == added("time_to_first_token_seconds_count") == 2
    assert 0 < added("spec_decode_num_accepted_tokens_total") < added("spec_decode_num_draft_tokens_total")
    assert added("spec_decode_num_accepted_tokens_per_pos_total") == added(
        "spec_decode_num_accepted_tokens_total"
    )


def test_a_schema_can_be_checked_before_it_is_used(reciting):
    assert reciting.post("/v1/schemas/check", json=HERO_FORMAT).json()["served"]
    assert "strin" in reciting.post("/v1/schemas/check", json={"type": "strin"}).json()["error"]
    for body in (b"{", b'{"messages": []}', b"[" * 1000):
        response = reciting.post("/v1/schemas/check", content=body)
        assert response.status_code == 400 and response.json()["error"]["message"]
