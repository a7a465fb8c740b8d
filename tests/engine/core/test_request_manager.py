import json
import threading
from concurrent.futures import Future

import pytest

from tests.support.scripted import ScriptedModel, generate, reciting, scripted_core, shared_compiler
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.core.sequence import SequenceStatus
from thinkgate.engine.protocol import EngineCoreRequest, ErrorCode, SamplingParams
from thinkgate.grammar.constraints import ConstraintError, Regex, Tool, ToolUse, Violation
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
    """A compiler and its one grammar, whose timing and validation results are in the test's hands."""

    slow = False

    def __init__(self, constraint=DIGITS, problems=(), checked_afterwards=False, compiled=True):
        self.matcher = shared_compiler(VOCABULARY).compile(constraint).result().matcher
        self.checked_afterwards, self.problems, self.answers = checked_afterwards, list(problems), []
        self.future = done(self) if compiled else Future()

    def compile(self, constraint):
        return self.future

    def check(self, answer, cut=False):
        self.answers.append(answer.decode())
        return done(Violation(self.problems.pop(0)) if self.problems else None)

    def objections(self, answer, wishes):
        return done([])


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
def test_an_answer_that_fails_validation_is_held_back_and_resampled_after_the_same_reasoning(
    speculative, holding
):
    stub = Stub(problems=["no", "no"], checked_afterwards="checked_afterwards" in holding)
    core = core_for("Some long thought</think>xxx", speculative, compiler=stub)
    (reply,) = generate(core, [request(streamed=holding.get("streamed", True))])
    assert len(set(stub.answers)) == 3
    assert (reply.reasoning, reply.answer, reply.finish) == ("Some long thought", stub.answers[-1], "stop")
    assert reply.last.discarded_tokens == 2 * len(VOCABULARY.encode("123<|im_end|>"))
    assert core.scheduler.pool.num_free == core.scheduler.pool.capacity


def test_resamples_are_bounded_and_nothing_invalid_is_sent():
    stub = Stub(problems=["too odd"] * 9, checked_afterwards=True)
    (reply,) = generate(core_for("a</think>123", compiler=stub, max_redraws=2), [request()])
    assert (reply.error.code, reply.answer, len(stub.answers)) == (ErrorCode.INVALID_ANSWER, "", 3)
    assert "3 attempts: too odd" in reply.error.message


def test_a_streamed_answer_that_fails_validation_is_an_error_and_never_a_stop():
    (reply,) = generate(core_for("a</think>123", compiler=Stub(problems=["no"])), [request()])
    assert (reply.finish, reply.error.code) == (None, ErrorCode.INVALID_ANSWER)


@with_and_without_drafts
def test_reasoning_goes_on_while_the_grammar_compiles_and_nothing_is_sent_before_it_has(speculative):
    stub = Stub(compiled=False)
    core = core_for("A thought</think>123", speculative, compiler=stub)
    core.requests.add(request())
    assert run_until_idle(core) == []
    assert core.requests.sequences["r"].tokens.tolist() == PROMPT + VOCABULARY.encode("A thought</think>")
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
def test_an_error_in_one_matcher_fails_that_request_alone(speculative, verb):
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
def test_the_token_limit_is_exact_at_every_slot_of_a_window(speculative):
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


def call_with(ids):
    return f'<tool_call>\n{{"name": "f", "arguments": {{"ids": {ids}}}}}\n</tool_call>'


DISTINCT = {"type": "object", "properties": {"ids": {"uniqueItems": True}}}
DISTINCT_CALLS = ToolUse("hermes", (Tool("f", json.dumps(DISTINCT)),), "required")


@with_and_without_drafts
@pytest.mark.parametrize("ids", [[0, 0], [0, 1]])
def test_a_call_is_validated_wherever_the_limit_cuts_the_reply(speculative, ids):
    text = f'a</think>{call_with(ids)}\n<tool_call>\n{{"name": "f", "arguments": {{"ids": "\u6f22\u5b57'
    tokens = VOCABULARY.encode(text)
    core = core_for(text, speculative, max_redraws=0)
    limits = range(1, len(tokens) + 1)
    replies = generate(core, [request(str(limit), DISTINCT_CALLS, limit) for limit in limits])
    for limit, reply in zip(limits, replies, strict=True):
        if b"[0, 0]}" in b"".join(VOCABULARY.pieces[token] for token in tokens[:limit]):
            assert (reply.answer, reply.error.code) == ("", ErrorCode.INVALID_ANSWER)
        else:
            assert (reply.ids, reply.finish) == (tokens[:limit], "length")


def test_resampling_never_writes_into_a_block_that_another_request_reads():
    stub, thought = Stub(), VOCABULARY.encode("abcdef</think>")
    first_check, check = Future(), stub.check
    stub.check = lambda answer, cut: check(answer) if first_check.done() else first_check
    core = core_for("abcdef</think>123", compiler=stub)
    core.requests.add(request(streamed=False))
    run_until_idle(core)
    refused = list(core.requests.sequences["r"].tokens)
    core.target.model.script = reciting(PROMPT, thought + VOCABULARY.encode("456"), STOP)
    first_check.set_result(Violation("no"))
    assert run_until_idle(core)[-1].finish == "stop"

    core.target.model.script = lambda context: 1 + (context[: len(refused)] == refused)
    (reader,) = generate(core, [EngineCoreRequest("reader", refused, 1, SamplingParams(temperature=0))])
    assert (reader.ids, reader.last.cached_tokens) == ([2], 12)


def test_an_answer_that_is_preempted_during_validation_can_still_be_resampled():
    stub = Stub()
    first_check, check = Future(), stub.check
    stub.check = lambda answer, cut: check(answer) if first_check.done() else first_check
    core = core_for("abcdef</think>123", compiler=stub, max_model_len=40, kv_cache_memory_bytes=4 * 48)
    core.requests.add(EngineCoreRequest("long", [9], 39, SamplingParams(temperature=0), ignore_eos=True))
    core.requests.add(request(limit=30, streamed=False))
    run_until_idle(core)
    assert core.requests.sequences["r"].status is SequenceStatus.VALIDATING_PREEMPTED
    first_check.set_result(Violation("no"))
    assert run_until_idle(core)[-1].finish == "stop" and stub.answers == ["123"]
    assert core.scheduler.pool.num_free == core.scheduler.pool.capacity


def test_choices_whose_grammar_is_compiling_leave_room_for_a_plain_request():
    stub = Stub(compiled=False)
    core = core_for("a</think>123", compiler=stub)
    for choice in range(20):
        core.requests.add(request(str(choice)))
    core.requests.add(request("plain", None))
    assert [output.request_id for output in run_until_idle(core) if output.finish] == ["plain"]
    stub.future.set_result(stub)
    assert sum(output.finish == "stop" for output in run_until_idle(core)) == 20
    assert core.requests.take_report()[1].waiting == 0


def test_a_request_that_leaves_cancels_its_compilation():
    stub = Stub(compiled=False)
    core = core_for("a", compiler=stub)
    core.requests.add(request())
    core.requests.abort("r")
    assert stub.future.cancelled() and run_until_idle(core) == []


class LateMatcher:
    """Each of its masks waits for a permit. Like a library's, all matchers of one grammar share a lock."""

    def __init__(self, inner, permits, lock):
        self._inner, self._permits, self._lock = inner, permits, lock

    def fill_mask(self, mask):
        assert threading.current_thread() is not threading.main_thread()
        with self._lock:
            assert self._permits.acquire(timeout=60)
            self._inner.fill_mask(mask)

    def __getattr__(self, name):
        assert threading.current_thread() is not threading.main_thread() or not self._lock.locked()
        return getattr(self._inner, name)


def slow_stub(constraint, permits):
    stub, lock = Stub(constraint), threading.Lock()
    quick = stub.matcher
    stub.slow, stub.matcher = True, lambda: LateMatcher(quick(), permits, lock)
    return stub


@with_and_without_drafts
def test_a_sequence_whose_mask_is_late_sits_out_while_the_others_finish(speculative):
    permits = threading.Semaphore(2)
    core = core_for("a</think>123" + "b" * 40, speculative, compiler=slow_stub(DIGITS, permits))
    core.requests.add(request("late"))
    (other,) = generate(core, [request("other", None)])
    assert (other.answer, other.finish) == ("123" + "b" * 40, "stop")
    late = core.requests.sequences["late"]
    assert late.is_running and len(late.reply.answer) <= 2
    permits.release(99)
    generate(core, [request("second")])
    assert late.reply.answer == b"123"


@with_and_without_drafts
def test_a_slow_grammar_gives_the_tokens_of_a_quick_one(speculative):
    use = ToolUse("hermes", (Tool("f", json.dumps({"type": "object"})),), "required")
    text = 'So on<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    requests = [request(str(n), use, thinking_budget=n or None) for n in range(3)]
    quick, slow = (
        generate(core_for(text, speculative, compiler=stub), requests)
        for stub in (Stub(use), slow_stub(use, threading.Semaphore(9999)))
    )
    assert [(reply.ids, reply.finish) for reply in slow] == [(reply.ids, reply.finish) for reply in quick]


@with_and_without_drafts
def test_a_lone_request_goes_on_when_its_slow_grammar_compiles_after_its_thought(speculative):
    stub = slow_stub(DIGITS, threading.Semaphore(9999))
    stub.future = Future()
    core = core_for("a</think>123", speculative, compiler=stub)
    core.requests.add(request())
    run_until_idle(core)
    reply = core.requests.sequences["r"].reply
    stub.future.set_result(stub)
    while core.requests.sequences:
        core.requests.inbox.get(timeout=10)()
        run_until_idle(core)
    assert reply.answer == b"123"


def test_an_error_in_a_late_mask_fails_that_request_alone():
    core = core_for("a</think>123", compiler=slow_stub(DIGITS, permits=None))
    broken, other = generate(core, [request(), request("other", None)])
    assert (broken.error.code, other.finish) == (ErrorCode.INTERNAL, "stop")


def test_accepted_drafts_are_counted_in_discarded_answers_too():
    core, stats = core_for("a</think>123", DRAFTING, compiler=Stub(problems=["no"])), []
    (reply,) = generate(core, [request(streamed=False)], stats)
    windows = [window for report in stats for window in report.windows.elements()]
    assert reply.last.drafted_tokens == sum(drafts for _, drafts, _ in windows)
    assert reply.last.accepted_tokens == sum(accepted for _, _, accepted in windows) > 0
