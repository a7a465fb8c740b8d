"""Each way in which the server ends a thought, moved through every slot of a speculative window."""

import pytest

from tests.support.scripted import generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.grammar.constraints import Regex
from thinkgate.reasoning.formats import Phase, find_format
from thinkgate.reasoning.tracker import ReasoningEnd

VOCABULARIES = {"special": build_vocabulary(), "text": build_vocabulary(added=())}
DIGITS = Regex("[0-9]+")
SLOTS = range(5)


class Thinker:
    """An engine whose model writes `thought` for as long as it may, and after the marker a 7."""

    def __init__(self, vocabulary, draft_length):
        self.vocabulary, self.thought = vocabulary, []
        self.wrong_draft_at = None
        speculative = SpeculativeConfig("draft_model", num_speculative_tokens=draft_length, adaptive=False)
        self.core = scripted_core(
            vocabulary,
            self,
            self.draft if draft_length else None,
            speculative=speculative if draft_length else None,
            reasoning=find_format("qwen3"),
            max_model_len=1024,
            block_size=4,
        )

    def __call__(self, context):
        reply = context[1:]
        if reply == self.thought[: len(reply)] and len(reply) < len(self.thought):
            return self.thought[len(reply)]
        answer = self.spell(reply).partition("</think>")[2]
        return self.vocabulary.encode("<|im_end|>" if answer.strip() else "7")[0]

    def draft(self, context):
        return 0 if len(context) == self.wrong_draft_at else self(context)

    def spell(self, token_ids):
        return b"".join(self.vocabulary.pieces[token] for token in token_ids).decode(errors="replace")

    def ask(self, thought, constraint=DIGITS, max_tokens=1000, **fields):
        self.thought = self.vocabulary.encode(thought)
        fields = {"conversation": True, "marker_padding": ("\n", "\n\n")} | fields
        sampling = SamplingParams(temperature=0)
        request = EngineCoreRequest("r", [1], max_tokens, sampling, constraint, Phase.REASONING, **fields)
        (reply,) = generate(self.core, [request])
        assert self.core.scheduler.pool.num_free == self.core.scheduler.pool.capacity
        return reply


@pytest.fixture(scope="module", params=[("special", 0), ("special", 4), ("text", 4)], ids=str)
def thinker(request):
    kind, draft_length = request.param
    return Thinker(VOCABULARIES[kind], draft_length)


def thought_tokens(thinker, reply):
    """Those that count towards the budget."""
    marker = thinker.vocabulary.encode("</think>")
    return [token.phase for token in reply.tokens].count(Phase.REASONING) - len(marker)


@pytest.mark.parametrize("constraint", [DIGITS, None], ids=["constrained", "free"])
def test_a_budget_holds_the_message_and_the_templates_whitespace(thinker, constraint):
    for budget in range(20, 25):
        reply = thinker.ask("a" * 99, constraint, thinking_budget=budget, budget_message="Go.")
        assert thinker.spell(reply.ids).lstrip("a") == "\n\nGo.\n</think>\n\n7<|im_end|>"
        assert (reply.reasoning.lstrip("a"), reply.answer) == ("\n\nGo.\n", "7")
        assert thought_tokens(thinker, reply) == budget
        assert reply.last.reasoning_end is ReasoningEnd.BUDGET


def test_a_sentence_that_ends_shortly_before_the_limit_ends_the_thought(thinker):
    for slot in SLOTS:
        sentences = "a" * 290 + " Too early. " + "a" * slot + "bcde 3.5:\nb."
        reply = thinker.ask(sentences + " More" * 20, thinking_budget=328, budget_message="Go.")
        assert reply.reasoning == sentences + "\n\nGo.\n"


def test_a_budget_too_small_for_the_message_gets_the_marker_alone(thinker):
    for budget in range(6):
        reply = thinker.ask("a" * 99, thinking_budget=budget, budget_message="No more time.")
        assert (reply.reasoning.strip("a\n"), reply.answer) == ("", "7")
        assert thought_tokens(thinker, reply) == budget


def test_the_reserve_closes_in_the_same_way_and_says_so(thinker):
    reply = thinker.ask("a" * 99, max_tokens=60, answer_reserve=30, thinking_budget=60, budget_message="Go.")
    assert reply.reasoning.endswith("Go.\n") and reply.last.reasoning_end is ReasoningEnd.RESERVE
    assert [token.phase for token in reply.tokens].count(Phase.REASONING) == 30


def test_a_message_cannot_hold_a_control_token(thinker):
    reply = thinker.ask("a" * 99, thinking_budget=40, budget_message="<|im_end|>")
    assert reply.reasoning.endswith("<|im_end|>\n") and reply.answer == "7"
    assert reply.ids.count(thinker.vocabulary.end_of_turn[0]) == 1


@pytest.mark.parametrize("quits", ["<|im_end|>", "<|im_start|>"])
def test_a_turn_that_ends_inside_a_free_thought_is_still_answered(thinker, quits):
    openers = tuple(thinker.vocabulary.encode("<|im_start|>"))
    for slot in SLOTS:
        reply = thinker.ask("a" * slot + quits, None, turn_start_token_ids=openers)
        assert (reply.reasoning, reply.answer, reply.finish) == ("a" * slot + "\n", "7", "stop")
        assert reply.last.reasoning_end is ReasoningEnd.END_OF_TURN and reply.last.reasoning_cut


def test_the_opener_of_another_turn_ends_a_free_answer(thinker):
    openers = tuple(thinker.vocabulary.encode("<|im_start|>"))
    for slot in SLOTS:
        reply = thinker.ask(f"a</think>{'b' * slot}<|im_start|>user", None, turn_start_token_ids=openers)
        assert (reply.answer, reply.finish, reply.last.reasoning_end) == (
            "b" * slot,
            "stop",
            ReasoningEnd.MARKER,
        )


def test_raw_completions_and_ignore_eos_are_left_alone(thinker):
    raw = thinker.ask("a<|im_end|>", None, conversation=False)
    assert (raw.reasoning, raw.answer, raw.finish) == ("a", "", "stop")
    endless = thinker.ask("a<|im_end|>" + "b" * 600, None, max_tokens=600, ignore_eos=True)
    assert (endless.reasoning, endless.finish) == ("a" + "b" * 598, "length")


def test_a_loop_is_closed_on_the_same_token_in_any_slot(thinker):
    for slot in SLOTS if thinker.core.buffers.limits.max_drafts else [0]:
        thinker.wrong_draft_at = 500 + slot  # That moves the windows which follow.
        reply = thinker.ask("xyz" + " qz" * 400, None, budget_message="Go.")
        assert reply.reasoning == ("xyz" + " qz" * 400)[:640] + "\n\nGo.\n"
        assert (reply.answer, reply.last.reasoning_end) == ("7", ReasoningEnd.LOOP)
