import pytest

from tests.support.serving import HERO_FORMAT, WEATHER, chat, engine_request, with_settings
from thinkgate.server.errors import ApiError

BEGUN = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "reasoning": "So"}]


@pytest.mark.parametrize(
    ("fields", "must_think", "budget"),
    [
        ({}, False, 50),
        ({"reasoning_effort": "minimal"}, True, 256),
        ({"reasoning_effort": "max"}, True, None),
        ({"thinking_token_budget": 9}, True, 9),
        ({"thinking_token_budget": -1}, False, None),
        ({"thinking_token_budget": 0}, False, 0),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True, 50),
        ({"enable_thinking": False, "thinking_token_budget": 9}, False, 0),
        ({"messages": BEGUN, "continue_final_message": True, "thinking_token_budget": 9}, False, 9),
    ],
)
def test_only_a_request_that_asks_must_think_and_the_default_budget_yields_to_it(
    model, fields, must_think, budget
):
    request = engine_request(with_settings(model, thinking_token_budget=50), chat() | fields)
    assert (request.must_think, request.thinking_budget) == (must_think, budget)
    assert request.second_thoughts == (budget != 0)


def test_the_early_exit_needs_an_answer_to_try(model):
    eager = with_settings(model, thinking_early_exit=True)
    bodies = (
        chat(response_format=HERO_FORMAT),
        chat(tools=[WEATHER]),
        chat(tools=[WEATHER], tool_choice="none"),
        chat(),
    )
    assert [engine_request(eager, body).early_exit for body in bodies] == [True, True, False, False]
    assert not engine_request(model, bodies[0]).early_exit
    with pytest.raises(ApiError, match="needs a response format"):
        engine_request(model, chat(thinking_early_exit=True))


def test_a_limit_of_no_calls_masks_them(model):
    assert engine_request(model, chat(tools=[WEATHER], max_tool_calls=0)).constraint.choice == "none"
    with pytest.raises(ApiError, match="max_tool_calls is 0"):
        engine_request(model, chat(tools=[WEATHER], max_tool_calls=0, tool_choice="required"))
