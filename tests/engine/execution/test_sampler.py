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


def draw(count, length, drafting=True, **options):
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
    counts = Counter(token for reply in draw(64, 100, **options) for token in reply)
    observed = torch.tensor([counts[token] for token in range(len(VOCABULARY))], dtype=torch.float64)
    wanted = scores[0].double().softmax(-1) * observed.sum()
    assert observed[wanted == 0].sum() == 0
    common, rare = wanted >= 5, (wanted > 0) & (wanted < 5)
    bins = [
        [*each[common].tolist(), *[each[rare].sum().item()] * int(rare.any())] for each in (observed, wanted)
    ]
    assert chisquare(*bins).pvalue > 0.001


def test_neighbouring_positions_and_seeds_are_independent():
    replies = torch.tensor(draw(64, 100, drafting=False, temperature=3.0, top_k=4))
    for first, second in ((replies[:, :-1], replies[:, 1:]), (replies[:-1], replies[1:])):
        pairs = Counter(zip(first.flatten().tolist(), second.flatten().tolist(), strict=True))
        tokens = replies.unique().tolist()
        assert chi2_contingency([[pairs[a, b] for b in tokens] for a in tokens]).pvalue > 0.001


def test_presence_and_frequency_penalties_follow_their_formula_inside_windows():
    (reply,) = draw(1, 60, temperature=0, presence_penalty=0.7, frequency_penalty=0.3, logit_bias=((9, 4.0),))
    counts, scores = torch.zeros(len(VOCABULARY)), logits(0)
    scores[9] += 4
    for token in reply:
        assert token == (scores - 0.3 * counts - 0.7 * (counts > 0)).argmax()
        counts[token] += 1


def test_a_batch_larger_than_one_launch_is_drawn_in_parts(monkeypatch):
    whole = draw(9, 12, frequency_penalty=0.5)
    monkeypatch.setattr(sampler, "MAX_SAMPLES", 5)
    assert draw(9, 12, frequency_penalty=0.5) == whole
