"""Tiny models that see, through the whole engine. Each token has the probability that transformers gives it."""

from contextlib import closing, nullcontext
from dataclasses import replace

import pytest
import torch

from tests.support.block_drafters import TinyBlockDrafter
from tests.support.families import save, tiny_model
from tests.support.heads import TinyEagle3
from tests.support.lazy_platform import LazyPlatform
from tests.support.scripted import generate
from tests.support.serving import HERO_FORMAT, chat, engine_request, load_model
from tests.support.vision import PLACEHOLDERS, QWEN, SMOL, picture, reference_inputs, save_seeing, showing
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.startup.load import build_core
from thinkgate.engine.vision.towers import Tower

WIDE, TALL, OTHER_WIDE = picture(70, 33, 1), picture(24, 41, 2), picture(70, 33, 3)
BOTH = ("Compare", WIDE, "with", TALL, "please.")
FAMILIES = pytest.mark.parametrize("family", [QWEN, SMOL])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    save(tiny_model("llama"), folder / "draft_model")
    return folder, {family: save_seeing(folder / family, family) for family in (QWEN, SMOL)}


class Engine:
    def __init__(self, models, family, method=None, platform=None, nodes=None, **settings):
        self._folder, self._family, self._oracle = models[0] / family, family, models[1][family]
        draft = str(models[0] / method) if method in ("eagle3", "draft_model", "dflash") else None
        speculative = method and SpeculativeConfig(
            method, draft, None, 3, False, prompt_lookup_min=1, tree_nodes=nodes
        )
        settings = {"max_model_len": 200, "max_num_seqs": 3, "max_num_batched_tokens": 21} | settings
        text = load_model(self._folder, "--device=cpu", "--no-show-schema", "--block-size=8")
        self.core = build_core(replace(text.settings.engine, speculative=speculative, **settings), platform)
        self._text, self._running = text.started(self.core.info), platform.lazily if platform else nullcontext
        self.close, self.stats, self._shown = self.core.requests.close, [], {}

    def request(self, *items, **fields):
        fields = {
            "max_tokens": 12,
            "temperature": 0.5,
            "seed": 1,
            "logprobs": True,
            "ignore_eos": True,
        } | fields
        request = engine_request(self._text, chat([showing(*items)], **fields))
        self._shown[request.id] = items
        return request

    def run(self, *requests, between_steps=None):
        with self._running():
            return generate(self.core, requests, self.stats, between_steps, lockstep=True)

    def __call__(self, *requests, between_steps=None):
        replies = self.run(*requests, between_steps=between_steps)
        for request, reply in zip(requests, replies, strict=True):
            assert reply.finish, reply.error
            chosen = [token.logprobs.chosen for token in reply.tokens]
            assert chosen == pytest.approx(self._logprobs(request, reply.ids), abs=2e-3)
        return replies

    def _logprobs(self, request, ids):
        items = self._shown[request.id]
        text = "".join(item if isinstance(item, str) else PLACEHOLDERS[self._family] for item in items)
        text = f"<|im_start|>user\n{text}<|im_end|><|im_start|>assistant\n"
        pictures = [item for item in items if not isinstance(item, str)]
        inputs = reference_inputs(self._folder, self._family, text, pictures) if pictures else {}
        prompt = inputs.pop("input_ids")[0].tolist() if pictures else request.prompt_token_ids
        assert request.prompt_token_ids == prompt
        # The prompt goes first, since transformers takes an image token in a reply for an image's.
        self._oracle.model.rope_deltas = None
        first = self._oracle(input_ids=torch.tensor([prompt]), use_cache=True, **inputs)
        rest = self._oracle(input_ids=torch.tensor([ids]), past_key_values=first.past_key_values)
        logits = torch.cat([first.logits[0, -1:], rest.logits[0, :-1]])
        return logits.log_softmax(-1)[range(len(ids)), ids].tolist()

    def total(self, name):
        return sum(getattr(report, name) for report in self.stats)


@pytest.fixture
def passes(monkeypatch):
    """The images that the tower is given."""
    seen, preprocess = [], Tower.preprocess
    monkeypatch.setattr(
        Tower, "preprocess", lambda self, image: seen.append(image) or preprocess(self, image)
    )
    return seen


def crowded_run(engine):
    """Two images in chunks, beside text and another image, in a cache too small for all. Returns the tokens."""
    first = engine.request(*BOTH, max_tokens=45)
    thinks = {"response_format": HERO_FORMAT, "thinking_token_budget": 5, "ignore_eos": False}
    requests = first, engine.request("Text.", max_tokens=45), engine.request(TALL, max_tokens=45, **thinks)
    replies = [
        *engine(*requests),
        *engine(engine.request(*BOTH, seed=2)),
        *engine(engine.request(*BOTH, seed=3)),
    ]
    assert replies[-1].last.cached_tokens > first.images[1].start
    assert replies[2].reasoning and replies[2].answer.startswith("{")
    assert engine.total("preemptions")
    return [reply.ids for reply in replies]


def crowded(models, monkeypatch, family, *arguments, **settings):
    blocks = {QWEN: 27, SMOL: 36}[family]
    monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", lambda *_: blocks)
    return closing(Engine(models, family, *arguments, **settings))


@pytest.fixture(scope="module")
def undrafted(models):
    tokens = {}
    for family in (QWEN, SMOL):
        with pytest.MonkeyPatch.context() as patch, crowded(models, patch, family) as engine:
            tokens[family] = crowded_run(engine)
    return tokens


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "method", "nodes"),
    [
        (QWEN, "mtp", None),
        (QWEN, "self", None),
        (SMOL, "self", 7),
        *(slow(QWEN, method, None) for method in ("ngram", "draft_model", "eagle3", "dflash")),
        *(slow(SMOL, method, 7) for method in ("draft_model", "eagle3", "dflash")),
    ],
)
def test_chunks_preemption_cache_hits_and_drafters_change_no_token(
    models, undrafted, monkeypatch, family, method, nodes
):
    if head := {"eagle3": TinyEagle3, "dflash": TinyBlockDrafter}.get(method):
        head(models[0] / method, models[1][family])
    with crowded(models, monkeypatch, family, method, nodes=nodes) as engine:
        assert crowded_run(engine) == undrafted[family]
    windows = [accepted for report in engine.stats for _, _, accepted in report.windows]
    assert windows
    if method == "self":  # It reads the target's KV, so with wrong positions it would seldom be right.
        assert sum(windows) > len(windows) / 2


@pytest.mark.parametrize(("family", "method", "nodes"), [(QWEN, "self", None), slow(SMOL, "self", 7)])
def test_graphs_on_a_lazy_stream_change_none_either(models, undrafted, monkeypatch, family, method, nodes):
    platform = LazyPlatform()
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: platform.kernels)
    with crowded(models, monkeypatch, family, method, platform, nodes) as engine:
        assert crowded_run(engine) == undrafted[family]
    assert platform.replays > 50


@pytest.mark.slow
@FAMILIES
def test_two_ranks_change_none_either(models, undrafted, monkeypatch, family):
    threads = torch.get_num_threads()
    with (
        crowded(models, monkeypatch, family, tensor_parallel_size=2) as engine,
        closing(engine.core.target.model),
    ):
        assert crowded_run(engine) == undrafted[family]
    torch.set_num_threads(threads)


@FAMILIES
def test_the_prefix_cache_is_keyed_by_an_images_content(models, passes, family):
    with closing(Engine(models, family, max_num_batched_tokens=200)) as engine:
        first, second = (engine.request("Look at it:", each, "What is it?") for each in (WIDE, OTHER_WIDE))
        assert first.prompt_token_ids == second.prompt_token_ids
        (one,), (other,) = engine(first), engine(second)
        assert other.last.cached_tokens <= second.images[0].start
        assert one.tokens[0].logprobs != other.tokens[0].logprobs
        (again,) = engine(engine.request("Look at it:", WIDE, "What is it?"))
        assert again.last.cached_tokens >= first.images[0].end
        engine(engine.request("Elsewhere", WIDE))
        assert len(passes) == 2
        engine(engine.request("Elsewhere", WIDE, cache_salt="another tenant"))
        assert len(passes) == 3


@FAMILIES
def test_requests_that_arrive_together_share_an_images_pass_and_its_kv(models, passes, family):
    with closing(Engine(models, family, max_num_batched_tokens=200)) as engine:
        requests = [engine.request(WIDE, "What is it?", seed=seed) for seed in range(3)]
        assert all(reply.last.cached_tokens >= requests[0].images[0].end for reply in engine(*requests)[1:])
    assert len(passes) == 1


def test_a_mixture_of_experts_sees_too(tmp_path):
    oracle = save_seeing(tmp_path / QWEN, QWEN, moe=True)
    with closing(Engine((tmp_path, {QWEN: oracle}), QWEN)) as engine:
        engine(engine.request(*BOTH))


def test_more_images_than_the_encoder_keeps_are_all_read(models):
    with closing(Engine(models, QWEN, max_model_len=400, max_num_batched_tokens=300)) as engine:
        pictures = [picture(45, 45, seed) for seed in range(9)]
        engine(engine.request(*pictures), engine.request(*reversed(pictures)))
        encoder = engine.core.scheduler.images.encoder
        assert not encoder.wanted
        assert sum(map(encoder.has, engine.request(*pictures).images)) < len(pictures)


def test_a_stream_moves_between_the_layers_of_a_pass(models):
    during = []

    def note():
        if any(job.layers for job in engine.core.scheduler.images.encoder._jobs.values()):
            during.append(engine.core.requests.sequences[text.id].length)

    with closing(Engine(models, SMOL, max_num_batched_tokens=6, max_model_len=900)) as engine:
        text, image = engine.request("Hi", max_tokens=800), engine.request(WIDE)
        engine.core.requests.add(text)
        engine(image, between_steps=note)
    assert len(set(during)) == len(during) > 2


def test_an_image_that_fails_or_is_abandoned_disturbs_no_other_request(models):
    def abort():
        if engine.core.scheduler.images.encoder.is_encoding(abandoned.images[0]):
            engine.core.requests.abort(abandoned.id)

    with closing(Engine(models, QWEN)) as engine:
        broken, abandoned = engine.request(WIDE), engine.request(OTHER_WIDE)
        broken = replace(broken, images=(replace(broken.images[0], data=b"no image"),))
        engine.core.requests.add(abandoned)
        failed, fine = engine.run(broken, engine.request(TALL), between_steps=abort)
        assert "could not be encoded" in failed.error.message and fine.finish
        assert not engine.core.scheduler.running and not engine.core.scheduler.images.prompts
        engine(engine.request(WIDE))
