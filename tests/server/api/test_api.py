"""From a request body to the engine's request, with no engine."""

import copy
import json
import random
from dataclasses import replace

import pytest

from tests.support.serving import HERO, HERO_FORMAT, WEATHER, chat, engine_request, prompt_of, with_settings
from thinkgate.grammar.constraints import Ebnf, JsonSchema, Regex
from thinkgate.reasoning.budget import DEFAULT_BUDGET_MESSAGE
from thinkgate.reasoning.formats import Phase
from thinkgate.server.api import chat as chat_route
from thinkgate.server.api import completions
from thinkgate.server.api.anthropic import request as anthropic
from thinkgate.server.api.responses import request as responses
from thinkgate.server.errors import ApiError
from thinkgate.server.http.body import parse_object
from thinkgate.server.settings import Limits

CLOCK = {"type": "function", "function": {"name": "clock"}}
BEGUN = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": '{"name"'}]
RELEASED_SEAL = "dGhpbmtnYXRlOlpvw6su"
CONVERSATIONS = [(chat_route, chat()), (responses, {"input": "Count."}), (anthropic, chat())]


def namespaces(*sizes):
    return [{"type": "namespace", "name": "n", "tools": [{"name": "f", "strict": True}] * n} for n in sizes]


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
        ({"tools": [WEATHER], "thinking_token_budget": 800}, Phase.UNDECIDED, None, 200),
        (
            {"tools": [WEATHER], "reasoning_effort": "minimal", "thinking_token_budget": -1},
            Phase.UNDECIDED,
            None,
            200,
        ),
        ({"reasoning_effort": "high"}, Phase.UNDECIDED, None, 0),
        ({"enable_thinking": False}, Phase.ANSWER, 0, 0),
        ({"think": False}, Phase.ANSWER, 0, 0),
        ({"think": "minimal"}, Phase.UNDECIDED, 256, 0),
        ({"thinking": False}, Phase.ANSWER, 0, 0),
        ({"thinking": {"type": "disabled"}}, Phase.ANSWER, 0, 0),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, Phase.UNDECIDED, 9, 0),
        ({"reasoning": {"effort": "none"}}, Phase.ANSWER, 0, 0),
        ({"reasoning": {"enabled": False}}, Phase.ANSWER, 0, 0),
        ({"reasoning": {"max_tokens": 9}}, Phase.UNDECIDED, 9, 0),
        ({"thinking_budget_tokens": 9}, Phase.UNDECIDED, 9, 0),
        ({"reasoning_effort": "none", "enable_thinking": True}, Phase.UNDECIDED, None, 0),
        ({"enable_thinking": True, "chat_template_kwargs": {"thinking": False}}, Phase.ANSWER, 0, 0),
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


@pytest.mark.parametrize(("route", "body"), CONVERSATIONS)
def test_how_a_thought_ends_follows_the_request_and_then_the_settings(model, route, body):
    def ending(model, **fields):
        request = engine_request(model, body | {"structured_outputs": {"regex": "a"}} | fields, route)
        return request.budget_message

    configured = with_settings(model, reasoning_budget_message="Enough.")
    assert ending(model) == DEFAULT_BUDGET_MESSAGE
    assert ending(configured) == "Enough."
    assert ending(configured, reasoning_budget_message="") == ""


def test_only_a_conversation_has_turns(model):
    turn_start = model.vocabulary.added["<|im_start|>"]
    request, raw = engine_request(model, chat()), engine_request(model, {"prompt": "a"}, completions)
    assert (request.conversation, request.turn_start_token_ids) == (True, (turn_start,))
    assert (raw.conversation, raw.turn_start_token_ids) == (False, ())


def test_choices_share_what_is_large(model):
    body = chat(n=3, logit_bias={"1": 1}, tools=[WEATHER])
    first, *others = chat_route.prepare(body, model).processed.requests
    for other in others:
        assert other.prompt_token_ids is first.prompt_token_ids and other.constraint is first.constraint
        assert other.sampling.logit_bias is first.sampling.logit_bias and other.id != first.id


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"response_format": {"type": "json_object", "schema": HERO}}, JsonSchema(json.dumps(HERO))),
        ({"response_format": HERO_FORMAT | {"type": "json_object"}}, JsonSchema(json.dumps(HERO))),
        ({"json_schema": HERO, "response_format": {"type": "json_object"}}, JsonSchema(json.dumps(HERO))),
        ({"json_schema": json.dumps(HERO), "grammar": ""}, JsonSchema(json.dumps(HERO))),
        ({"json_schema": HERO_FORMAT["json_schema"]}, JsonSchema(json.dumps(HERO))),
        ({"json_schema": json.dumps(HERO_FORMAT)}, JsonSchema(json.dumps(HERO))),
        ({"format": {"name": "hero", "schema": HERO, "version": 2}}, JsonSchema(json.dumps(HERO))),
        ({"structured_outputs": {"json": HERO_FORMAT, "_backend": "a"}}, JsonSchema(json.dumps(HERO))),
        ({"structured_outputs": {"json": {"name": "f", "parameters": HERO}}}, JsonSchema(json.dumps(HERO))),
        ({"response_format": {"type": "json_object", "value": HERO}}, JsonSchema(json.dumps(HERO))),
        ({"text": {"format": {"type": "json_schema", "schema": HERO}}}, JsonSchema(json.dumps(HERO))),
        (
            {"output_config": {"format": HERO_FORMAT}, "response_format": HERO_FORMAT},
            JsonSchema(json.dumps(HERO)),
        ),
        ({"format": {"enum": [1], "schema": HERO}}, JsonSchema(json.dumps({"enum": [1], "schema": HERO}))),
        ({"format": HERO}, JsonSchema(json.dumps(HERO))),
        ({"format": "json"}, JsonSchema('{"type": "object"}')),
        ({"grammar": 'root ::= "a"'}, Ebnf('root ::= "a"')),
        ({"ebnf": 'root ::= "a"'}, Ebnf('root ::= "a"')),
        ({"regex": "a+"}, Regex("a+")),
    ],
)
def test_other_servers_constraints_are_enforced(model, fields, constraint):
    for route, body in [*CONVERSATIONS, (completions, {"prompt": "a"})]:
        assert engine_request(model, body | fields, route).constraint == constraint


def test_minus_one_is_no_limit(model):
    for route, body in (
        (chat_route, chat(max_tokens=-1, max_completion_tokens=-1)),
        (responses, {"input": "a", "max_output_tokens": -1}),
        (completions, {"prompt": "a", "max_tokens": -1, "thinking_token_budget": -1}),
    ):
        request = engine_request(model, body, route)
        assert (request.max_tokens + len(request.prompt_token_ids), request.thinking_budget) == (1000, None)


def test_an_imperfect_tool_is_repaired_unless_it_is_strict(model):
    def tools(**fields):
        function = {"name": "f", "description": None, "parameters": sloppy, **fields}
        return engine_request(model, chat(tools=[{"function": function}] * 2)).constraint.tools

    sloppy = {"type": "OBJECT", "properties": {"a": {"type": "int", "required": True}}}
    repaired = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    assert [(json.loads(tool.parameters), tool.strict) for tool in tools()] == [(repaired, False)]
    assert [(json.loads(tool.parameters), tool.strict) for tool in tools(strict=True)] == [(sloppy, True)]
    for parameters in ([], "nonsense", 7, json.dumps(HERO)):
        assert len(tools(parameters=parameters, description=["odd"])) == 1


@pytest.mark.parametrize(
    ("assistant", "result", "shown"),
    [
        (
            {"content": [{"type": "thinking", "thinking": "Hm."}, "Wait."]},
            "1",
            "<think>Hm.</think>Wait.<tool_call>",
        ),
        ({"content": [{"type": "reasoning", "text": "Hm."}]}, "1", "<think>Hm.</think><tool_call>"),
        (
            {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
            "1",
            "<think>Hm.<",
        ),
        ({"content": [{"type": "redacted_thinking", "data": "x"}]}, "1", "assistant\n<tool_call>"),
        ({"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]}, "1", "<think>Hm.</think>"),
        ({"thinking_blocks": [{"type": "thinking", "signature": RELEASED_SEAL}]}, "1", "<think>Zoë.</think>"),
        (
            {"reasoning_details": [{"summary": "No"}, {"text": "H"}, {"text": "m."}]},
            "1",
            "<think>Hm.</think>",
        ),
        ({"reasoning_details": [{"summary": "Hm."}, {"data": "theirs"}]}, "1", "<think>Hm.</think>"),
        ({"reasoning": "Hm.", "reasoning_details": [{"text": "Hm."}]}, "1", "<think>Hm.</think>"),
        ({"tool_calls": [{"custom": {"name": "c", "input": "a"}}]}, "1", '"c", "arguments": {"input": "a"}'),
        ({}, {"text": "é", "n": 1}, 'tool\n{"text": "é", "n": 1}<'),
        ({}, [{"type": "file", "name": "a"}, 2], 'tool\n[{"type": "file", "name": "a"}, 2]<'),
        ({}, {"type": "text", "text": "a"}, "tool\na<"),
        ({}, {}, "tool\n{}<"),
        ({}, False, "tool\nfalse<"),
        ({}, "1", '{"a": "\ufffd"}'),
    ],
)
def test_odd_histories_are_shown_for_what_they_mean(model, assistant, result, shown):
    call = {"id": "1", "function": {"name": "f", "arguments": r'{"a": "\ud83d"}'}}
    turns = [
        BEGUN[0],
        {"role": "assistant", "tool_calls": [call], **assistant},
        {"role": "tool", "content": result},
    ]
    assert shown in prompt_of(model, chat(turns, chat_template_kwargs={"self": 1}))


def test_media_from_a_tool_become_a_line_of_text_on_every_route(model):
    def histories(result, beside):
        use = {"type": "tool_use", "name": "f"}
        answered = [{"type": "tool_result", "content": [result]}, beside]
        called = [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]
        shown = {"role": "user", "content": [beside]}
        yield chat_route, chat([*called, {"role": "tool", "content": [result]}, shown])
        yield responses, {"input": [{"type": "function_call_output", "output": [result]}, shown]}
        yield (
            anthropic,
            chat([{"role": "assistant", "content": [use]}, {"role": "user", "content": answered}]),
        )

    image, file = {"type": "image", "source": {"data": "AAAA"}}, {"type": "input_file", "file_data": "AAAA"}
    for route, body in histories(image, file):
        prompt = prompt_of(model, body, route)
        assert (
            "[An image was left out" in prompt and "[A file was left out" in prompt and "AAAA" not in prompt
        )


@pytest.mark.parametrize("route", [chat_route, responses, anthropic])
def test_a_released_signature_still_opens(model, route):
    sealed = {"role": "assistant", "content": [{"type": "thinking", "signature": RELEASED_SEAL}]}
    item = {"type": "reasoning", "summary": ["Less."], "encrypted_content": RELEASED_SEAL}
    body = {"messages": [BEGUN[0], sealed, BEGUN[0]], "input": [BEGUN[0], item, BEGUN[0]]}
    assert "<think>Zoë.</think>" in prompt_of(model, body, route)


def test_free_text_is_continued_beside_tools(model):
    body = chat(BEGUN, continue_final_message=True, tools=[WEATHER])
    assert prompt_of(model, body).endswith('{"name"') and engine_request(model, body).continues_text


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
        (chat_route, chat(tools=[WEATHER, {"name": "weather"}]), "tools"),
        (chat_route, chat(tools=[{"name": "f", "parameters": [1], "strict": True}]), "tools[0].parameters"),
        (chat_route, chat(logit_bias={str(token): "x" for token in range(9000)}), "logit_bias.0"),
        (chat_route, chat(max_tokens=0), "max_tokens"),
        (chat_route, chat(thinking_token_budget=-2), "thinking_token_budget"),
        (chat_route, chat(enable_thinking=True, think=False), "think"),
        (chat_route, chat(thinking={"type": "maybe"}), "thinking.type"),
        (chat_route, chat(reasoning_budget_message="Done.</think>"), "reasoning_budget_message"),
        (chat_route, chat(regex="a", response_format=HERO_FORMAT), "response_format"),
        (chat_route, chat(nvext={"guided_json": HERO}), "nvext"),
        (chat_route, chat(guided_decoding={"json": HERO}), "guided_decoding"),
        (chat_route, chat(guided_json_object=True), "guided_json_object"),
        (chat_route, chat(extra_body={"structured_outputs": {"regex": "a"}}), "extra_body"),
        (chat_route, chat(structured_outputs={"json_schema": HERO}), "structured_outputs.json_schema"),
        (chat_route, chat(lora_path="sql"), "lora_path"),
        (chat_route, chat(best_of=3), "best_of"),
        (responses, {"input": "a", "suppress_tokens": [1]}, "suppress_tokens"),
        (completions, {"prompt": "a", "tools": [WEATHER]}, "tools"),
        (
            chat_route,
            chat(BEGUN, continue_final_message=True, tools=[WEATHER], tool_choice="required"),
            "continue_final_message",
        ),
        (completions, {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        (responses, {"input": "a", "tools": [{"type": "local_shell"}]}, "tools[0].type"),
        (anthropic, chat([{"role": "user", "content": [{"type": "image"}]}]), "messages[0].content[0]"),
        (anthropic, chat(tools=[{"type": "bash_20250124", "name": "bash"}]), "tools[0].type"),
        (anthropic, chat(tool_choice={"type": "tool"}), "tool_choice.name"),
        (anthropic, chat(system=7), "system"),
        (chat_route, chat(tools=[{"type": "custom", "custom": {}}]), "tools[0].custom.name"),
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


@pytest.mark.parametrize(
    ("limit", "route", "body", "param"),
    [
        (10_000, responses, lambda n: {"input": [{"id": "rs_1"}] * (n - 1) + BEGUN[:1]}, "input"),
        (10_000, responses, lambda n: {"input": "a", "tools": [{"type": "web_search"}] * n}, "tools"),
        (10_000, responses, lambda n: {"input": "a", "tools": namespaces(5000, n - 5000)}, "tools"),
        (200_000, chat_route, lambda n: chat(json_schema=json.dumps({"enum": [0] * (n + 1)})), "json_schema"),
        (1024, chat_route, lambda n: chat(reasoning_budget_message="a" * n), "reasoning_budget_message"),
        (
            (1 << 20) // 21,
            completions,
            lambda n: {"prompt": [[1] * 25_000, [1] * (n - 25_000)], "echo": True, "logprobs": 20},
            "echo",
        ),
    ],
)
def test_a_stated_limit_is_served_and_one_more_is_refused(model, limit, route, body, param):
    model = replace(model, max_model_len=30_000)
    assert engine_request(model, body(limit), route)
    with pytest.raises(ApiError) as caught:
        engine_request(model, body(limit + 1), route)
    assert caught.value.param == param


def test_calls_stream_by_the_request_and_then_the_flag_but_only_in_a_stream(model):
    def streams_calls(model, **fields):
        return chat_route.prepare(chat(**fields), model).processed.output_options.stream_calls

    flagged = with_settings(model, tool_stream=True)
    assert streams_calls(flagged, stream=True) and not streams_calls(model, stream=True)
    assert not streams_calls(flagged, stream=True, tool_stream=False) and not streams_calls(flagged)


def test_a_huge_prompt_is_refused_without_tokenizing_all_of_it(model):
    with pytest.raises(ApiError, match=r"too long: over \d{5} tokens"):
        engine_request(model, chat("x" * 2_000_000))


def test_a_wrong_value_anywhere_in_a_request_is_the_clients_error(model):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    turns = [
        {
            "role": "assistant",
            "content": [{"type": "text", "text": "a"}, {"type": "thinking", "thinking": "a"}],
            "tool_calls": [call],
        },
        {"role": "tool", "content": [{"type": "text", "text": "a"}]},
    ]
    allowed = {"type": "allowed_tools", "allowed_tools": {"tools": [WEATHER]}}
    items = [{"type": "reasoning", "content": ["a"]}, {"type": "function_call", "name": "f"}, {"id": "rs_1"}]
    items += [{"type": "custom_tool_call", "name": "c", "namespace": "n", "input": "a"}]
    custom = {
        "type": "custom",
        "name": "c",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a"},
    }
    codex_tools = [{"type": "namespace", "name": "n", "tools": [custom]}, {"type": "web_search"}]
    text = {"type": "text", "text": "a"}
    document = {"type": "document", "title": "a", "source": {"type": "content", "content": [text]}}
    use, thought = {"type": "tool_use", "name": "f", "input": {}}, {"type": "thinking", "signature": "a"}
    blocks = [
        {"role": "assistant", "content": [thought, use]},
        {"role": "user", "content": [{"type": "tool_result", "content": [text]}, document]},
    ]
    anthropic_fields = {"tool_choice": {"type": "tool", "name": "f"}, "thinking": {"type": "enabled"}}
    shared = {
        "stop": ["a"],
        "logit_bias": {"1": 1},
        "seed": 1,
        "top_k": 1,
        "structured_outputs": {"json": None},
    }
    bodies = {
        chat_route: chat(turns, tools=[WEATHER], tool_choice=allowed, response_format=HERO_FORMAT, **shared),
        responses: {
            "input": items,
            "text": {"format": {"type": "json_object"}},
            "reasoning": {},
            "tools": codex_tools,
            **shared,
        },
        completions: {"prompt": ["a", [1]], "logprobs": 1, "json_schema": {"schema": {}}, **shared},
        anthropic: chat(
            blocks, system=[text], tools=[{"name": "f", "input_schema": HERO}], **anthropic_fields
        ),
    }
    wrong = (None, True, -1, 10**30, float("inf"), "", "x", [], [[]], [None], {}, {"type": {}}, {"name": []})
    rng, refused = random.Random(0), 0
    for route, body in list(bodies.items()) * 400:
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


@pytest.mark.parametrize("stray", [{"type": "object"}, {"required": ["name"]}])
def test_a_wrapper_with_a_keyword_outside_its_schema_is_refused(model, stray):
    wrapper = {"name": "hero", "schema": HERO, **stray}
    with pytest.raises(ApiError, match=f"`{next(iter(stray))}` beside `name` and `schema`"):
        engine_request(model, chat(structured_outputs={"json": wrapper}))
