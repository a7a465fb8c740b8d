from collections import Counter

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.scripted import ScriptedModel, generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.execution import sampler
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams

VOCABULARY = build_vocabulary()


class FixedModel(ScriptedModel):
    """The same logits after any context, so that samples are independent and their distribution is known."""

    def __init__(self, logits):
        super().__init__(VOCABULARY, lambda context: -1)
        self.base = logits


def logits(seed):
    return 2 * torch.randn(len(VOCABULARY), generator=torch.Generator().manual_seed(seed))


def sample(count, length, drafting=True, **options):
    speculative = (
        SpeculativeConfig("draft_model", num_speculative_tokens=3, adaptive=False) if drafting else None
    )
    draft = FixedModel(logits(0) + 0.4 * logits(1)) if drafting else None
    core = scripted_core(VOCABULARY, FixedModel(logits(0)), draft, speculative=speculative, max_num_seqs=64)
    requests = [
        EngineCoreRequest(str(n), [1], length, SamplingParams(seed=n, **options), ignore_eos=True)
        for n in range(count)
    ]
    return [reply.ids for reply in generate(core, requests)]


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.6, "top_k": 20, "top_p": 0.95}, [TopKLogitsWarper(20), TopPLogitsWarper(0.95)]),
        ({"temperature": 2.0, "top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"temperature": 1.3, "min_p": 0.05}, [MinPLogitsWarper(0.05)]),
    ],
)
def test_speculative_samples_fit_the_exact_distribution(options, warpers):
    scores = logits(0)[None] / options["temperature"]
    for warper in warpers:
        scores = warper(None, scores)
    counts = Counter(token for reply in sample(64, 100, **options) for token in reply)
    observed = torch.tensor([counts[token] for token in range(len(VOCABULARY))], dtype=torch.float64)
    wanted = scores[0].double().softmax(-1) * observed.sum()
    assert observed[wanted == 0].sum() == 0
    common, rare = wanted >= 5, (wanted > 0) & (wanted < 5)
    bins = [
        [*each[common].tolist(), *[each[rare].sum().item()] * int(rare.any())] for each in (observed, wanted)
    ]
    assert chisquare(*bins).pvalue > 0.001


def test_neighbouring_positions_and_seeds_are_independent():
    replies = torch.tensor(sample(64, 100, drafting=False, temperature=3.0, top_k=4))
    for first, second in ((replies[:, :-1], replies[:, 1:]), (replies[:-1], replies[1:])):
        pairs = Counter(zip(first.flatten().tolist(), second.flatten().tolist(), strict=True))
        tokens = replies.unique().tolist()
        assert chi2_contingency([[pairs[a, b] for b in tokens] for a in tokens]).pvalue > 0.001


def test_presence_and_frequency_penalties_follow_their_formula_inside_windows():
    (reply,) = sample(
        1, 60, temperature=0, presence_penalty=0.7, frequency_penalty=0.3, logit_bias=((9, 4.0),)
    )
    counts, scores = torch.zeros(len(VOCABULARY)), logits(0)
    scores[9] += 4
    for token in reply:
        assert token == (scores - 0.3 * counts - 0.7 * (counts > 0)).argmax()
        counts[token] += 1


def test_a_batch_larger_than_one_launch_is_sampled_in_parts(monkeypatch):
    whole = sample(9, 12, frequency_penalty=0.5)
    monkeypatch.setattr(sampler, "MAX_SAMPLES", 5)
    assert sample(9, 12, frequency_penalty=0.5) == whole


def test_each_choice_of_a_request_has_its_own_noise():
    core = scripted_core(VOCABULARY, FixedModel(logits(0)))
    requests = [
        EngineCoreRequest(str(n), [1], 12, SamplingParams(choice=choice), ignore_eos=True)
        for n, choice in enumerate((0, 1, 0))
    ]
    first, second, again = (reply.ids for reply in generate(core, requests))
    assert first == again != second


def test_a_request_id_that_is_used_again_starts_with_no_penalties():
    core = scripted_core(VOCABULARY, FixedModel(logits(0)))
    request = EngineCoreRequest(
        "r", [1], 12, SamplingParams(temperature=0, frequency_penalty=2), ignore_eos=True
    )
    assert generate(core, [request])[0].ids == generate(core, [request])[0].ids


def test_a_prompts_logprobs_are_the_models_in_chunks_and_past_the_prefix_cache(monkeypatch):
    monkeypatch.setattr(sampler, "MAX_LOGPROB_SAMPLES", 7)
    model, prompt = ScriptedModel(VOCABULARY, lambda context: sum(context) % 50, 1), list(range(45))
    core, found = scripted_core(VOCABULARY, model, max_num_batched_tokens=16), []
    for name in "ab":
        core.requests.add(EngineCoreRequest(name, prompt, 1, SamplingParams(prompt_logprobs=2)))
        while core.step(
            lambda outputs, _: found.extend(o.prompt_logprobs for o in outputs if o.prompt_logprobs)
        ):
            pass
    hidden = torch.tensor([[sum(prompt[:end]) % 50, -1, -1, -1] for end in range(1, 45)])
    wanted = model.logits(hidden).log_softmax(-1)
    assert found[0] == found[1]
    assert [each.chosen for each in found[0]] == pytest.approx(wanted[range(44), prompt[1:]].tolist())
    assert [value for each in found[0] for _, value in each.top] == pytest.approx(
        wanted.topk(2).values.flatten()
    )
