"""From a request body to the engine's request, with no engine."""

import copy
import json
import random
from dataclasses import replace

import pytest

from tests.support.serving import HERO, HERO_FORMAT, WEATHER, chat, write_model
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase
from thinkgate.server.api import chat as chat_route
from thinkgate.server.api import completions
from thinkgate.server.api.responses import request as responses
from thinkgate.server.cli.configure import settings_from
from thinkgate.server.cli.flags import parse_serve
from thinkgate.server.errors import ApiError
from thinkgate.server.http.body import parse_object
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.settings import Limits

CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), generation={"top_k": 20, "top_p": 0.95})
    return replace(ServedModel.load(settings_from(parse_serve([str(folder)]))), max_model_len=1000)


def engine_request(model, body, route=chat_route):
    return route.prepare(body, model).processed.requests[0]


def prompt_of(model, body, route=chat_route):
    return b"".join(
        model.vocabulary.pieces[token] for token in engine_request(model, body, route).prompt_token_ids
    ).decode()


def test_defaults_come_from_the_generation_config_and_null_is_unset(model):
    request = engine_request(
        model, chat(temperature=None, top_p=0.5, top_k=None, max_tokens=None, tools=None, unheard_of=1)
    )
    assert (request.sampling.top_k, request.sampling.top_p) == (20, 0.5)
    assert request.max_tokens == 1000 - len(request.prompt_token_ids)


def test_a_seed_is_random_unless_sent_and_shared_by_the_choices(model):
    assert engine_request(model, chat()).sampling.seed != engine_request(model, chat()).sampling.seed
    requests = chat_route.prepare(chat(seed=5, n=2), model).processed.requests
    assert [(request.sampling.seed, request.sampling.choice) for request in requests] == [(5, 0), (5, 1)]


@pytest.mark.parametrize(
    ("fields", "phase", "budget", "reserve"),
    [
        ({}, Phase.UNDECIDED, None, 0),
        ({"response_format": HERO_FORMAT}, Phase.UNDECIDED, None, 200),
        ({"tools": [WEATHER], "reasoning_effort": "minimal"}, Phase.UNDECIDED, 256, 200),
        (
            {"tools": [WEATHER], "reasoning_effort": "minimal", "thinking_token_budget": 7},
            Phase.UNDECIDED,
            7,
            0,
        ),
        ({"reasoning_effort": "none"}, Phase.ANSWER, 0, 0),
        ({"chat_template_kwargs": {"thinking": False}}, Phase.ANSWER, 0, 0),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"thinking": True}}, Phase.UNDECIDED, None, 0),
    ],
)
def test_budgets_and_the_reserve_follow_the_request(model, fields, phase, budget, reserve):
    request = engine_request(model, chat(max_tokens=800, **fields))
    assert (request.first_phase, request.thinking_budget, request.answer_reserve) == (phase, budget, reserve)


def test_a_tool_choice_narrows_the_grammar_but_not_the_prompt(model):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    for choice, expected in ((CLOCK, ("required", False)), (allowed, ("auto", True))):
        body = chat(tools=[WEATHER, CLOCK], tool_choice=choice, response_format=HERO_FORMAT)
        use = engine_request(model, body).constraint
        assert ([tool.name for tool in use.tools], (use.choice, use.parallel)) == (["clock"], expected)
        assert use.answer == JsonSchema(json.dumps(HERO)) and "weather clock" in prompt_of(model, body)


def test_the_schema_is_shown_only_on_request(model):
    body = chat(
        [{"role": "system", "content": "Be brief."}, *chat()["messages"]], response_format=HERO_FORMAT
    )
    assert "age" not in prompt_of(model, body)
    shown = prompt_of(model, body | {"show_schema": True})
    assert json.dumps(HERO) in shown and shown.count("system") == 1


def test_responses_items_give_the_same_prompt_as_chat_messages(model):
    calls = [{"id": name, "function": {"name": name, "arguments": '{"a": 1}'}} for name in "xy"]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Go."}]},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "x", "content": "1"},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "item_reference", "id": "rs_1"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls),
        {"type": "function_call_output", "call_id": "x", "output": "1"},
    ]
    expected = prompt_of(model, chat(messages))
    assert "<think>Hm.</think>Wait.<tool_call>" in expected
    assert prompt_of(model, {"instructions": "Be brief.", "input": items}, responses) == expected


BEGUN = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": '{"name"'}]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (chat_route, {}, "messages"),
        (chat_route, chat([{"role": "wizard", "content": ""}]), "messages[0].role"),
        (chat_route, chat([{"role": "user"}]), "messages[0].content"),
        (chat_route, chat([{"role": "user", "content": [{"type": "image_url"}]}]), "messages[0].content[0]"),
        (chat_route, chat([None] * 1000), "messages"),
        (chat_route, chat(model="other"), "model"),
        (chat_route, chat(temperature=-1), "temperature"),
        (chat_route, chat(max_tokens=1000), "max_tokens"),
        (chat_route, chat(max_tokens=5, min_tokens=6), "min_tokens"),
        (chat_route, chat(n=17), "n"),
        (chat_route, chat(logit_bias={"99999": 1}), "logit_bias"),
        (chat_route, chat(stop_token_ids=[-1]), "stop_token_ids"),
        (chat_route, chat(top_logprobs=2), "top_logprobs"),
        (chat_route, chat(logprobs=True, top_logprobs=21), "top_logprobs"),
        (chat_route, chat(functions=[{"name": "f"}]), "functions"),
        (chat_route, chat(web_search_options={}), "web_search_options"),
        (chat_route, chat(guided_json=HERO), "guided_json"),
        (chat_route, chat(response_format={"type": "json_schema"}), "response_format.json_schema.schema"),
        (chat_route, chat(structured_outputs={"json": "{"}), "structured_outputs.json"),
        (
            chat_route,
            chat(structured_outputs={"regex": "a"}, response_format=HERO_FORMAT),
            "structured_outputs.regex",
        ),
        (chat_route, chat(tools=[WEATHER], tool_choice=CLOCK), "tool_choice"),
        (chat_route, chat(tool_choice="required"), "tool_choice"),
        (chat_route, chat(tools=[WEATHER, WEATHER]), "tools[1]"),
        (chat_route, chat(tools=[{"type": "custom"}]), "tools[0].type"),
        (chat_route, chat(chat_template_kwargs={"chat_template": "x"}), "chat_template_kwargs.chat_template"),
        (chat_route, chat(chat_template_kwargs={"thinking": "false"}), "chat_template_kwargs.thinking"),
        (chat_route, chat(continue_final_message=True), "continue_final_message"),
        (
            chat_route,
            chat(BEGUN, continue_final_message=True, response_format=HERO_FORMAT),
            "continue_final_message",
        ),
        (completions, {"prompt": ""}, "prompt"),
        (completions, {"prompt": [1, 99999]}, "prompt"),
        (completions, {"prompt": "a", "suffix": "b"}, "suffix"),
        (responses, {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        (responses, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        (responses, {"input": "a", "text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
def test_a_bad_request_names_its_parameter(model, route, body, param):
    with pytest.raises(ApiError) as caught:
        route.prepare(body, model)
    assert caught.value.param == param and 400 <= caught.value.status < 500


def test_a_huge_prompt_is_refused_without_tokenizing_all_of_it(model):
    with pytest.raises(ApiError, match=r"too long: over \d{5} tokens"):
        engine_request(model, chat("x" * 2_000_000))


def test_a_wrong_value_anywhere_in_a_request_is_the_clients_error(model):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    turns = [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [call]}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"tools": [WEATHER]}}
    items = [{"type": "reasoning", "content": ["a"]}, {"type": "function_call", "name": "f"}, {"id": "rs_1"}]
    shared = {
        "stop": ["a"],
        "logit_bias": {"1": 1},
        "seed": 1,
        "top_k": 1,
        "structured_outputs": {"json": None},
    }
    bodies = {
        chat_route: chat(turns, tools=[WEATHER], tool_choice=allowed, response_format=HERO_FORMAT, **shared),
        responses: {"input": items, "text": {"format": {"type": "json_object"}}, "reasoning": {}, **shared},
        completions: {"prompt": ["a", [1]], "logprobs": 1, **shared},
    }
    wrong = (None, True, -1, 10**30, float("inf"), "", "x", [], [[]], [None], {}, {"type": {}}, {"name": []})
    rng, refused = random.Random(0), 0
    for route, body in list(bodies.items()) * 500:
        changed = node = copy.deepcopy(body)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.3:
                break
            node = node[key]
        node[key] = copy.deepcopy(rng.choice(wrong))
        try:
            route.prepare(changed, model).stream_start()
        except ApiError as error:
            refused += 1
            assert error.status == 400, changed
    assert 500 < refused < 1400


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_read_as_windows_saves_it_too(encoding):
    assert parse_object('{\r\n"a": "é\\ud83e\\udd8a"}'.encode(encoding), Limits()) == {"a": "é🦊"}


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"a": NaN}', b'{"a": 1e999}', b'{"a": "\\ud83e"}', b'{"a": "\xe9"}']
)
def test_a_body_that_is_not_a_strict_json_object_is_refused(body):
    with pytest.raises(ApiError) as caught:
        parse_object(body, Limits())
    assert caught.value.code == "invalid_json"


def test_depth_counts_brackets_outside_strings_alone():
    value = {'[\\"[': "{[" * 20 + "\\"}
    for _ in range(7):
        value = {'"]]': value}
    assert parse_object(json.dumps(value).encode(), Limits(max_json_depth=8)) == value
    with pytest.raises(ApiError, match="--max-json-depth"):
        parse_object(json.dumps({"a": value}).encode(), Limits(max_json_depth=8))
