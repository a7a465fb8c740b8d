"""The real engine on graphs and a lazy stream writes what it writes on a plain CPU, and seeded errors show."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from tests.support.block_drafters import TinyBlockDrafter
from tests.support.checkpoints import save_pair
from tests.support.decoders import random_texts
from tests.support.heads import TinyEagle3, TinyMtp
from tests.support.lazy_platform import LazyPlatform
from tests.support.scripted import generate
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import LOOKUP_ONLY, EngineConfig, SpeculativeConfig, StartupError
from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.transfer import Download
from thinkgate.engine.protocol import EngineCoreRequest, Origin, SamplingParams
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.policy import DraftPlan, DraftPolicy
from thinkgate.engine.startup.load import build_core
from thinkgate.engine.state.windows import Windows
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format

FIELDS = {"name": {"type": "string", "maxLength": 3}, "character_age": {"enum": [7, 19, None]}}
OBJECT = JsonSchema(json.dumps({"type": "object", "properties": FIELDS, "required": list(FIELDS)}), False)
# No mask can keep items apart, so most first answers are resampled.
DISTINCT = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 3}, "uniqueItems": True}
DISTINCT = JsonSchema(json.dumps(DISTINCT | {"minItems": 4, "maxItems": 4}), False)
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4}
JOBS = [
    (SamplingParams(temperature=0), OBJECT, 50),
    (SamplingParams(seed=1, temperature=0.6, top_k=20, top_p=0.95, logprobs=3), None, 20),
    (SamplingParams(seed=2, temperature=0.4, logit_bias=((40, 3.0),), **PENALTIES), None, 24),
    (
        SamplingParams(seed=3, logit_bias=((build_vocabulary().encode("1")[0], 4.0),), **PENALTIES),
        DISTINCT,
        40,
    ),
]
REQUESTS = [
    EngineCoreRequest(str(n), prompt, limit, sampling, constraint, Phase.REASONING, thinking_budget=5 + n)
    for n, ((sampling, constraint, limit), prompt) in enumerate(
        zip(JOBS, random_texts([21, 3, 14, 9]), strict=True)
    )
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_pair(folder)
    TinyMtp(folder / "moe", "qwen3_moe", "qwen")
    TinyEagle3(folder / "eagle3", AutoModelForCausalLM.from_pretrained(folder / "moe"))
    return folder


def configure(folder, method=None, model="target", nodes=None, **settings):
    draft = {"draft_model": "draft", "eagle3": "eagle3"}.get(method)
    speculative = method and SpeculativeConfig(
        method, draft and str(folder / draft), None, 3, False, prompt_lookup_min=1, tree_nodes=nodes
    )
    settings |= {"max_model_len": 80, "max_num_seqs": 4, "max_num_batched_tokens": 12, "block_size": 4}
    return EngineConfig(
        str(folder / model), speculative=speculative, reasoning=find_format("qwen3"), **settings
    )


@pytest.fixture(scope="module")
def expected(folder):
    found = {}
    for model in ("target", "moe"):
        core = build_core(configure(folder, model=model, device="cpu"))
        found[model] = generate(core, REQUESTS)
        core.requests.close()
    return found


@pytest.fixture
def simulate(monkeypatch):
    """Runs the requests with room for 90 tokens of KV, so that some are preempted."""
    cores = []

    def simulate(config, after_start=lambda: None, requests=REQUESTS):
        platform, stats = LazyPlatform(), []
        monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: platform.kernels)
        monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", lambda *_: 22)
        cores.append(build_core(config, platform))
        after_start()
        with platform.lazily():
            return generate(cores[-1], requests, stats, lockstep=True), stats, platform

    yield simulate
    for core in cores:
        core.requests.close()


def assert_same(replies, expected):
    assert [(r.ids, r.finish, bool(r.error)) for r in replies] == [
        (r.ids, r.finish, bool(r.error)) for r in expected
    ]
    chosen = [[token.logprobs.chosen for token in each[1].tokens] for each in (replies, expected)]
    assert chosen[0] == pytest.approx(chosen[1], abs=1e-3)


@pytest.mark.parametrize(
    ("method", "model", "settings"),
    [
        *((method, "target", {}) for method in (None, "ngram", "draft_model", "self")),
        *((method, "moe", {}) for method in ("mtp", "eagle3")),
        ("self", "target", {"model_impl": "transformers"}),
        *((method, "target", {"nodes": 5}) for method in ("draft_model", "self")),
        *((method, "moe", {"nodes": 5}) for method in ("mtp", "eagle3")),
        ("draft_model", "target", {"async_scheduling": False}),
    ],
)
def test_every_drafter_gives_the_tokens_of_a_plain_cpu(folder, expected, simulate, method, model, settings):
    replies, stats, platform = simulate(configure(folder, method, model, **settings))
    assert_same(replies, expected[model])
    assert sum(report.preemptions for report in stats) and sum(report.resamples for report in stats)
    assert platform.replays > 50
    assert "nodes" not in settings or any(5 in window for report in stats for window in report.windows)


@pytest.mark.parametrize("method", [None, "self"])
def test_lookups_and_windows_of_several_lengths_give_them_too(
    folder, expected, simulate, monkeypatch, method
):
    monkeypatch.setattr(DraftPolicy, "draft_cost", 0.05)
    monkeypatch.setattr(DraftPolicy, "choose", lambda *_: DraftPlan(3 if method else 0))
    config = configure(folder, method)
    speculative = replace(config.speculative, adaptive=True) if method else LOOKUP_ONLY
    replies, stats, _ = simulate(replace(config, speculative=speculative))
    assert_same(replies, expected["target"])
    assert max(drafts for report in stats for _, drafts, _ in report.windows) > 3


@pytest.mark.parametrize("nodes", [None, 5], ids=["chain", "tree"])
def test_with_no_masks_the_host_launches_every_round_and_the_target_before_it_waits(
    folder, simulate, monkeypatch, nodes
):
    events, wait, forward = [], Download.wait, ModelRunner.forward

    def listen():
        monkeypatch.setattr(Download, "wait", lambda self: events.append("w") or wait(self))
        monkeypatch.setattr(ModelRunner, "forward", lambda *args: events.append("f") or forward(*args))

    request = replace(REQUESTS[2], max_tokens=40, thinking_budget=None)
    simulate(configure(folder, "draft_model", nodes=nodes), listen, [request])
    # After the target's samples come the catch-up, the rounds (a chain's from the draft loop) and the target.
    assert "".join(events).count("wffffw" if nodes else "wffw") > 8


@pytest.mark.parametrize(("method", "model"), [("draft_model", "target"), ("mtp", "moe")])
def test_the_draft_loop_drafts_what_single_rounds_would(folder, simulate, monkeypatch, method, model):
    drafts, add_known, propose = [], Windows.add_known, AutoregressiveDrafter.propose

    def record(self, rows, tokens, *rest):
        drafts[-1].update(zip(rows.repeat(tokens.shape[1]).tolist(), tokens.ravel().tolist(), strict=True))
        add_known(self, rows, tokens, *rest)

    monkeypatch.setattr(Windows, "add_known", record)
    unmasked = [replace(request, constraint=None, thinking_budget=None) for request in REQUESTS[1:]]
    for most in (3, 1):
        monkeypatch.setattr(
            AutoregressiveDrafter, "propose", lambda *args, most=most: propose(*args[:3], min(args[3], most))
        )
        drafts.append(Counter())
        simulate(
            configure(folder, method, model),
            requests=[replace(r, sampling=SamplingParams(n)) for n, r in enumerate(unmasked)],
        )
    assert drafts[0] == drafts[1] and drafts[0].total() > 50


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_a_block_drafter_gives_them_with_the_marker_in_any_slot(folder, simulate, monkeypatch, kind):
    """At this temperature, a random drafter is right only if its graphs give it the target's noise."""
    monkeypatch.setattr(DraftPolicy, "choose", lambda *_: DraftPlan(3))
    keys = {"selector_top_k": 384} if kind == "dflash2" else {}
    TinyBlockDrafter(folder / kind, AutoModelForCausalLM.from_pretrained(folder / "moe"), kind, **keys)
    requests = [
        EngineCoreRequest(
            str(n),
            [7 + n],
            16,
            SamplingParams(seed=n, temperature=60.0),
            OBJECT,
            Phase.REASONING,
            thinking_budget=1 + n,
        )
        for n in range(4)
    ]
    plain = build_core(configure(folder, model="moe", device="cpu"))
    expected = generate(plain, requests)
    plain.requests.close()
    nodes = 6 if kind == "dflash" else None
    speculative = SpeculativeConfig("dflash", str(folder / kind), None, 3, kind == "dspark", tree_nodes=nodes)
    replies, *_ = simulate(
        replace(configure(folder, model="moe"), speculative=speculative), requests=requests
    )
    assert [reply.ids for reply in replies] == [reply.ids for reply in expected]
    assert all(reply.tokens[1].origin is Origin.DRAFTED for reply in replies[1:])
    assert any(token.origin is Origin.DRAFTED and token.answer for reply in replies for token in reply.tokens)


def never_upload_masks(patch):
    patch.setattr(Buffers, "flush_masks", lambda self: None)


def overwrite_masks_in_flight(patch):
    flush = Buffers.flush_masks

    def flush_and_reuse(self):
        flush(self)
        self.masks.words.fill(-1)

    patch.setattr(Buffers, "flush_masks", flush_and_reuse)


def record_the_event_before_the_copy(patch):
    download = Download.__init__

    def early(self, tensor, platform):
        event = platform.record_event()
        download(self, tensor, platform)
        self._await_arrival = event

    patch.setattr(Download, "__init__", early)


@pytest.mark.parametrize(
    "seed_error", [never_upload_masks, overwrite_masks_in_flight, record_the_event_before_the_copy]
)
def test_a_seeded_error_on_the_stream_changes_the_tokens(folder, expected, simulate, monkeypatch, seed_error):
    replies, *_ = simulate(configure(folder, "draft_model"), lambda: seed_error(monkeypatch))
    assert [reply.ids for reply in replies] != [reply.ids for reply in expected["target"]]


@pytest.fixture
def rebound_buffer(monkeypatch):
    run = ModelRunner._run

    def rebinding(self, inputs, size):
        self._hidden = None if self._hidden is None else self._hidden.clone()
        run(self, inputs, size)

    monkeypatch.setattr(ModelRunner, "_run", rebinding)


def test_a_graph_whose_buffer_was_rebound_stops_start_up(folder, simulate, rebound_buffer):
    with pytest.raises(
        StartupError, match=r"graph of the forward pass .* differs from an eager run .*--enforce-eager"
    ):
        simulate(configure(folder))


def test_the_way_round_a_wrong_graph_works(folder, expected, simulate, rebound_buffer):
    replies, _, platform = simulate(replace(configure(folder), enforce_eager=True))
    assert_same(replies, expected["target"])
    assert platform.replays == 0


def test_a_tree_in_a_batch_too_large_for_the_graphs_of_trees_runs_eagerly(
    folder, expected, simulate, monkeypatch
):
    monkeypatch.setattr("thinkgate.engine.execution.model_runner.TREE_GRAPH_TOKENS", 4)
    assert_same(simulate(configure(folder, "draft_model", nodes=7))[0], expected["target"])
