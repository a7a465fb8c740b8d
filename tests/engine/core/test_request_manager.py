import json
from concurrent.futures import Future

import pytest

from tests.support.scripted import ScriptedModel, generate, reciting, scripted_core, shared_compiler
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, ErrorCode, SamplingParams
from thinkgate.grammar.constraints import ConstraintError, JsonSchema, Regex, Tool, ToolUse
from thinkgate.reasoning.formats import Phase, find_format

VOCABULARY = build_vocabulary()
STOP, PROMPT = VOCABULARY.end_of_turn[0], [1, 2, 3]
DIGITS = Regex("[0-9]{3}")
DRAFTING = SpeculativeConfig("draft_model", num_speculative_tokens=4, adaptive=False)
with_and_without_drafts = pytest.mark.parametrize("speculative", [None, DRAFTING], ids=["plain", "drafting"])


def done(value):
    future = Future()
    future.set_result(value)
    return future


class Stub:
    """A compiler and its one grammar, whose timing and verdicts are in the test's hands."""

    def __init__(self, constraint=DIGITS, verdicts=(), checked_afterwards=False, compiled=True):
        self.matcher = shared_compiler(VOCABULARY).compile(constraint).result().matcher
        self.checked_afterwards, self.verdicts, self.answers = checked_afterwards, list(verdicts), []
        self.future = done(self) if compiled else Future()

    def compile(self, constraint):
        return self.future

    def check(self, answer):
        self.answers.append(answer.decode())
        return done(self.verdicts.pop(0) if self.verdicts else None)


def core_for(text, speculative=None, **settings):
    script = reciting(PROMPT, VOCABULARY.encode(text), STOP)
    settings |= {"reasoning": find_format("qwen3"), "speculative": speculative, "block_size": 4}
    return scripted_core(VOCABULARY, script, speculative and script, **settings)


def request(name="r", constraint=DIGITS, limit=100, **fields):
    return EngineCoreRequest(
        name, PROMPT, limit, SamplingParams(temperature=0), constraint, Phase.REASONING, **fields
    )


def run_until_idle(core):
    outputs = []
    core.requests.drain_inbox()
    while core.step(lambda sent, stats: outputs.extend(sent)):
        core.requests.drain_inbox()
    return outputs


@with_and_without_drafts
@pytest.mark.parametrize("holding", [{"checked_afterwards": True}, {"streamed": False}])
def test_an_answer_that_fails_its_check_is_held_back_and_drawn_again_after_the_same_reasoning(
    speculative, holding
):
    stub = Stub(verdicts=["no", "no"], checked_afterwards="checked_afterwards" in holding)
    core = core_for("Some long thought</think>xxx", speculative, compiler=stub)
    (reply,) = generate(core, [request(streamed=holding.get("streamed", True))])
    assert len(set(stub.answers)) == 3
    assert (reply.reasoning, reply.answer, reply.finish) == ("Some long thought", stub.answers[-1], "stop")
    assert reply.last.discarded_tokens == 2 * len(VOCABULARY.encode("123<|im_end|>"))
    assert core.scheduler.pool.num_free == core.scheduler.pool.capacity


def test_redraws_are_bounded_and_nothing_invalid_is_sent():
    stub = Stub(verdicts=["too odd"] * 9, checked_afterwards=True)
    (reply,) = generate(core_for("a</think>123", compiler=stub, max_redraws=2), [request()])
    assert (reply.error.code, reply.answer, len(stub.answers)) == (ErrorCode.INVALID_ANSWER, "", 3)
    assert "3 attempts: too odd" in reply.error.message


def test_a_streamed_answer_that_fails_its_check_is_an_error_and_never_a_stop():
    (reply,) = generate(core_for("a</think>123", compiler=Stub(verdicts=["no"])), [request()])
    assert (reply.finish, reply.error.code) == (None, ErrorCode.INVALID_ANSWER)


@with_and_without_drafts
def test_reasoning_goes_on_while_the_grammar_compiles_and_nothing_is_sent_before_it_has(speculative):
    stub = Stub(compiled=False)
    core = core_for("A thought</think>123", speculative, compiler=stub)
    core.requests.add(request())
    assert run_until_idle(core) == []
    assert core.requests.sequences["r"].tokens == PROMPT + VOCABULARY.encode("A thought</think>")
    stub.future.set_result(stub)
    tokens = [token for output in run_until_idle(core) for token in output.tokens]
    assert [token.id for token in tokens] == VOCABULARY.encode("A thought</think>123<|im_end|>")


@with_and_without_drafts
def test_a_call_that_opens_before_its_grammar_has_compiled_waits_for_it(speculative):
    use = ToolUse("hermes", (Tool("f", json.dumps({"type": "object"})),), "required")
    text, stub = 'So<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', Stub(use, compiled=False)
    core = core_for(text, speculative, compiler=stub)
    core.requests.add(request(constraint=use))
    run_until_idle(core)
    stub.future.set_result(stub)
    assert run_until_idle(core)[-1].finish == "stop"
    assert stub.answers == [text.removeprefix("So")]


def test_a_constraint_that_fails_to_compile_is_refused_even_if_the_reply_was_already_cut():
    stub = Stub(compiled=False)
    core = core_for("A long thought", compiler=stub)
    core.requests.add(request(limit=3))
    assert run_until_idle(core) == []
    stub.future.set_exception(ConstraintError("no such keyword"))
    (output,) = run_until_idle(core)
    assert (output.tokens, output.error.code) == ([], ErrorCode.BAD_CONSTRAINT)


@with_and_without_drafts
@pytest.mark.parametrize("verb", ["accept", "fill_mask", "commit"])
def test_a_fault_in_one_matcher_fails_that_request_alone(speculative, verb):
    stub = Stub()
    sound = stub.matcher

    class Broken:
        inner = sound()

        def __getattr__(self, name):
            if name == verb:
                raise IndexError("a bug")
            return getattr(self.inner, name)

    stub.matcher = Broken
    core = core_for("a</think>123", speculative, compiler=stub)
    broken, other = generate(core, [request(), request("other", None)])
    assert (broken.error.code, other.answer, other.finish) == (ErrorCode.INTERNAL, "123", "stop")
    assert core.scheduler.pool.num_free == core.scheduler.pool.capacity


def test_logits_that_are_not_finite_fail_a_constrained_request_and_not_the_engine():
    model = ScriptedModel(VOCABULARY, lambda context: -1)
    model.base[:] = float("nan")
    (reply,) = generate(
        scripted_core(VOCABULARY, model), [EngineCoreRequest("r", PROMPT, 9, constraint=DIGITS)]
    )
    assert "no finite logit" in reply.error.message


@with_and_without_drafts
def test_the_token_limit_is_exact_at_every_place_of_a_window(speculative):
    core = core_for("abcdefghijklmnop", speculative)
    replies = generate(core, [request(str(limit), None, limit) for limit in range(1, 12)])
    assert [(len(reply.ids), reply.finish) for reply in replies] == [
        (limit, "length") for limit in range(1, 12)
    ]


def test_stop_token_ids_end_a_free_reply_and_cannot_cut_a_constrained_one():
    two = VOCABULARY.encode("2")[0]
    requests = [request("free", None, stop_token_ids=(two,)), request(stop_token_ids=(two,))]
    free, bound = generate(core_for("a</think>123", DRAFTING), requests)
    assert (free.answer, free.finish, bound.answer, bound.finish) == ("1", "stop", "123", "stop")


def test_tool_choice_none_keeps_the_opener_out_of_reasoning_too():
    use = ToolUse("hermes", (Tool("f", "{}"),), "none")
    (reply,) = generate(core_for("a<tool_call>b</think>c<tool_call>"), [request(constraint=use)])
    assert reply.finish == "stop" and VOCABULARY.added["<tool_call>"] not in reply.ids


@with_and_without_drafts
def test_an_answer_that_loops_is_cut_only_when_that_is_asked_for(speculative):
    text, schema = 'a</think>"' + "ha " * 200, JsonSchema('{"type": "string"}')
    cut, whole = (
        generate(core_for(text, speculative, stop_loops=on), [request(constraint=schema, limit=400)])[0]
        for on in (True, False)
    )
    assert (cut.finish, len(cut.ids), len(whole.ids)) == ("length", 2 + 288, 400)
