"""Start-up and steps at Qwen3's sizes, on a GPU that is not there."""

import shlex
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

from tests.support.gpus import QWEN3_06B, QWEN3_5_27B, QWEN3_8B
from tests.support.published import save_hollow_gpt_oss
from tests.support.weight_formats import hollow_awq
from thinkgate.engine.config import LOOKUP_ONLY, EngineConfig, SpeculativeConfig
from thinkgate.engine.execution.buffers import DraftTable
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.sampler import Sampler
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.state.windows import Windows
from thinkgate.grammar.constraints import Regex
from thinkgate.reasoning.formats import Phase, find_format
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve

fake_cuda = pytest.importorskip("tests.support.fake_cuda")

ANY_TEXT = Regex(".*")  # The fake GPU samples the same token, whatever the mask.
SAMPLINGS = [
    SamplingParams(temperature=0.6, top_k=20, top_p=0.95),
    SamplingParams(presence_penalty=1.5),
    SamplingParams(logit_bias=((5, 1.0),), repetition_penalty=1.1),
    SamplingParams(logprobs=5),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The shallow ones have the real sizes but for their depth."""
    shallow, experts = {"num_hidden_layers": 2}, {"num_experts": 128, "moe_intermediate_size": 768}
    shapes = {"Qwen/Qwen3-8B": QWEN3_8B, "Qwen/Qwen3-0.6B": QWEN3_06B}
    shapes |= {"target": QWEN3_8B | shallow, "draft": QWEN3_06B | shallow}
    shapes["moe"] = QWEN3_8B | shallow | experts | {"hidden_size": 2048, "family": "qwen3_moe"}
    shapes["awq"] = shapes["moe"] | {"num_experts": 16, "mlp_only_layers": [0]}
    hybrid = {"family": "qwen3_5_moe_text", "layer_types": ["linear_attention", "full_attention"]}
    shapes["hybrid"] = QWEN3_5_27B | shallow | hybrid | {"num_experts": 16}
    folders = {
        name: fake_cuda.save_hollow(tmp_path_factory.mktemp("model"), **shape)
        for name, shape in shapes.items()
    }
    hollow_awq(folders["awq"])
    folders["gpt-oss"] = save_hollow_gpt_oss(tmp_path_factory.mktemp("model"), num_local_experts=8, **shallow)
    for kind in ("dflash2", "dspark"):
        folder = tmp_path_factory.mktemp(kind)
        folders[kind] = fake_cuda.save_hollow_block_drafter(folder, kind, shapes["target"], depth=1, rows=4)
    return folders


@pytest.fixture(autouse=True)
def flat_trees(monkeypatch):
    """Whatever the fake GPU sends is one number, which is no tree's shape."""
    learn = Windows.learn_trees

    def learn_flat(self, rows, drafts, parents, depths, counts):
        depths = np.minimum(np.arange(drafts.shape[1]), 1)
        learn(self, rows, drafts, 0, depths, drafts.shape[1] - 1)

    monkeypatch.setattr(Windows, "learn_trees", learn_flat)


@contextmanager
def serving(name, config):
    with fake_cuda.FakeGpu(name) as gpu:
        core = gpu.start(config)
        try:
            yield gpu, core
        finally:
            core.requests.close()


def configure(models, method=None, model="target", nodes=None, **settings):
    draft = models["draft"] if method == "draft_model" else None
    speculative = (
        LOOKUP_ONLY
        if method == ""
        else method and SpeculativeConfig(method, draft, adaptive=False, tree_nodes=nodes)
    )
    return EngineConfig(models[model], speculative=speculative, reasoning=find_format("qwen3"), **settings)


def step(core, count=1):
    for _ in range(count):
        core.requests.drain_inbox()
        core.step(lambda outputs, stats: None)


def add(core, name, sampling, length=20, constraint=None):
    core.requests.add(
        EngineCoreRequest(name, [len(name) + 70] * length, 900, sampling, constraint, Phase.ANSWER)
    )


def serve_a_mix(core):
    """Batches of many sizes, up to the largest, with every kind of option."""
    for number in range(256):
        add(core, str(number), SAMPLINGS[number % 4], 1 + number % 7, ANY_TEXT if number % 3 else None)
        step(core, number in (0, 1, 2, 3, 4, 16, 17, 60, 130))
    step(core, 2)
    core.requests.abort("0")
    add(core, "long", SAMPLINGS[0], 4000)
    step(core, 3)


@pytest.mark.parametrize(
    ("name", "method", "settings"),
    [
        ("H100", "", {}),
        ("L4", "draft_model", {}),
        ("A100", "self", {}),
        ("RTX 5090", "ngram", {"quantization": "int4", "max_num_seqs": 200}),
        ("H100", "draft_model", {"model": "moe", "nodes": 15}),
        ("RTX 4090", None, {"model": "awq"}),
        ("RTX 4090", None, {"model": "hybrid"}),
        ("L4", "", {"model": "gpt-oss", "max_model_len": 32768}),
        ("A10", "draft_model", {"enforce_eager": True, "dtype": "float16"}),
    ],
)
def test_serving_compiles_nothing_waits_only_for_events_and_fits_the_plan(models, name, method, settings):
    with serving(name, configure(models, method, **settings)) as (gpu, core):
        serve_a_mix(core)
        assert len(core.scheduler.running) >= 200
        assert bool(core.buffers.limits.windows) == (settings.get("model") == "gpt-oss")
        assert 0.88 < gpu.memory.peak / gpu.memory.total < 0.905


@pytest.mark.parametrize("kind", ["dflash2", "dspark"])
def test_a_block_drafters_window_is_one_graph_and_its_repicks_compile_nothing(models, kind):
    speculative = SpeculativeConfig("dflash", models[kind], None, 3, adaptive=False)
    config = configure(models, max_num_seqs=3, max_num_batched_tokens=8, max_model_len=1024)
    with serving("L4", replace(config, speculative=speculative)) as (gpu, core):
        add(core, "free", SAMPLINGS[1], 1)
        gpu.counts.clear()
        step(core)
        assert gpu.counts.pop("graphs") == 3  # The first two are the target's forward and its sampler.
        # The fake GPU samples one token, which this allows only once.
        add(core, "constrained", SAMPLINGS[1], 1, Regex(".[0-9]+"))
        core.requests.inbox.get(timeout=60)()
        step(core)
        assert gpu.counts["graphs"] == 4


def test_one_requests_penalties_and_biases_leave_the_batch_in_its_graphs(models):
    with serving("H100", configure(models, "draft_model")) as (gpu, core):
        counts = []
        for name, sampling in enumerate(SAMPLINGS):
            core.requests.add(EngineCoreRequest(str(name), [70] * 20, 900, sampling))
            step(core, 3)
            gpu.counts.clear()
            step(core)
            counts.append(gpu.counts.copy())
    assert {count["graphs"] for count in counts} == {
        3 + 5
    }  # The target, its sampler, the catch-up, the rounds.
    extra = [count["launches"] - counts[0]["launches"] for count in counts]
    assert max(extra[:3]) <= 6 and extra[3] <= 20


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("L4", 11_560),
        *(pytest.param(*row, marks=pytest.mark.slow) for row in (("A100", 70_000), ("H100", 215_000))),
    ],
)
def test_the_readmes_and_composes_command_starts_with_a_useful_cache(models, pytestconfig, name, tokens):
    compose = yaml.safe_load((pytestconfig.rootpath / "docker/compose.yaml").read_text())
    command = compose["services"]["thinkgate"]["command"].partition(":-")[2].rstrip("}")
    assert f"thinkgate serve {command}" in (pytestconfig.rootpath / "README.md").read_text()
    config = settings_from(parse_serve([models.get(word, word) for word in shlex.split(command)])).engine
    with serving(name, config) as (gpu, core):
        assert core.scheduler.pool.capacity * config.block_size > tokens
        serve_a_mix(core)
        assert gpu.memory.peak < 0.905 * gpu.memory.total


def leave_a_tensor_on_the_host(patch):
    create = DraftTable.__init__
    patch.setattr(
        DraftTable, "__init__", lambda self, shape, device: create(self, shape, torch.device("cpu"))
    )


def wait_in_a_capture(patch):
    run = ModelRunner._run

    def waiting(self, inputs, size):
        run(self, inputs, size)
        self.graph_config.platform.record_event()()

    patch.setattr(ModelRunner, "_run", waiting)


def miss_a_dtype_in_warm_up(patch):
    """Logits are widened only where a request has penalties, as no request in the warm-up has."""
    draw = Sampler.sample

    def widening(self, draws):
        logits = self._runner.model.logits
        if self._table.adjusts_logits[draws.rows].any():
            patch.setattr(self._runner.model, "logits", lambda hidden: logits(hidden).float())
        return draw(self, draws)

    patch.setattr(Sampler, "sample", widening)


@pytest.mark.parametrize(
    ("seed_error", "eager", "message"),
    [
        (leave_a_tensor_on_the_host, False, "stayed on the host"),
        (wait_in_a_capture, False, "waits for the device in a capture"),
        (miss_a_dtype_in_warm_up, True, "_summarize compiles after warm-up"),
    ],
)
def test_a_seeded_error_is_found(models, monkeypatch, seed_error, eager, message):
    seed_error(monkeypatch)
    config = replace(configure(models), enforce_eager=eager)
    with pytest.raises(fake_cuda.CudaError, match=message), serving("H100", config) as (_, core):
        serve_a_mix(core)
