"""The self-check, and a whole request, on the Triton kernels: on a GPU, or else in Triton's interpreter."""

import json
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import save_tokenizer
from tests.support.decoders import MIXTURE, load, make_batch, save_tiny
from tests.support.deepseek import KERNELS
from tests.support.families import save, tiny_model
from tests.support.kernels import DEVICE, GPU, TRITON
from tests.support.scripted import generate
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import EngineConfig, SpeculativeConfig, StartupError
from thinkgate.engine.distributed.commands import CheckKernels
from thinkgate.engine.distributed.worker import Worker
from thinkgate.engine.execution.platform import Platform, platform_for
from thinkgate.engine.kernels import dispatch as suite
from thinkgate.engine.kernels.dispatch import REFERENCE, checked, triton_kernels
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format

SCHEMA = JsonSchema(json.dumps({"enum": ["yes", "no"]}))
SAMPLING = SamplingParams(seed=1, temperature=0.7, top_k=20, top_p=0.9, presence_penalty=0.5, logprobs=2)
REQUEST = EngineCoreRequest("r", [5, 9, 70], 12, SAMPLING, SCHEMA, Phase.REASONING, thinking_budget=2)


class CheckedCpu(Platform):
    asynchronous = True


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    settings = MIXTURE | {"num_experts": 2, "mlp_only_layers": [0], "vocab_size": len(build_vocabulary())}
    save_tiny(folder, "qwen3_moe", **settings)
    save_tokenizer(folder)
    limits = {
        "max_model_len": 16,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 2,
        "kv_cache_memory_bytes": 1 << 20,
    }
    speculative = SpeculativeConfig("self", None, None, 2, False, forced_tokens=False)
    return EngineConfig(
        str(folder), None, "cpu", "float32", speculative=speculative, reasoning=find_format("qwen3"), **limits
    )


@pytest.fixture(scope="module")
def hybrid(config, tmp_path_factory):
    shape = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = tiny_model("qwen3_5_text", linear_num_key_heads=1, linear_num_value_heads=1, **shape)
    return replace(config, model=str(save(model, tmp_path_factory.mktemp("hybrid"))), speculative=None)


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return save(tiny_model("deepseek_v4"), tmp_path_factory.mktemp("v4"))


def serve(config, platform=None):
    core = build_core(config, platform)
    try:
        return generate(core, [REQUEST])[0]
    finally:
        core.requests.close()


def serve_on(kernels, config, monkeypatch):
    monkeypatch.setattr(suite, "cpu_kernels", lambda name: kernels)
    return serve(replace(config, enforce_eager=True), CheckedCpu(torch.device("cpu")))


@pytest.mark.slow
def test_a_request_through_the_triton_kernels_gets_the_tokens_of_the_cpu(config, monkeypatch):
    expected = serve(config)
    if DEVICE == "cuda":
        reply = serve(config, platform_for(torch.device("cuda", 0)))
    else:
        monkeypatch.setattr(
            "thinkgate.engine.startup.assemble.warm_up", lambda *_: 0
        )  # The interpreter compiles nothing.
        reply = serve_on(TRITON, config, monkeypatch)
    assert reply.ids == expected.ids and json.loads(reply.answer) in ("yes", "no")


@pytest.mark.slow
def test_v4_passes_the_self_check_on_its_triton_kernels_and_gets_the_tokens_of_the_cpu(
    config, v4, monkeypatch
):
    config = replace(config, model=str(v4), speculative=None, max_model_len=512, max_num_batched_tokens=12)
    expected, kernels = serve(config), replace(REFERENCE, **{name: getattr(TRITON, name) for name in KERNELS})
    monkeypatch.setattr("thinkgate.engine.startup.assemble.warm_up", lambda *_: 0)
    if DEVICE == "cuda":
        assert serve(config, platform_for(torch.device("cuda", 0))).ids == expected.ids
    else:
        assert serve_on(replace(kernels, checker=TRITON.checker), config, monkeypatch).ids == expected.ids


def spoiled(kernel):
    """Right but for its last token."""

    def run(*operands):
        result = kernel(*operands)
        first = (result[0] if isinstance(result, tuple) else result).clone()
        first[-1 if first.is_floating_point() else -2 :] = first.roll(1, -1)[-1] if first.ndim > 1 else 0
        return (first, *result[1:]) if isinstance(result, tuple) else first

    return run


@pytest.mark.parametrize(
    "name",
    [
        "add_norm",
        "rotate_and_store",
        "attend",
        "fused_moe",
        "gemm",
        "sample",
        "rank",
    ],
)
def test_a_wrong_kernel_stops_start_up_and_is_named_with_a_way_round(config, monkeypatch, name):
    kernels = checked(replace(REFERENCE, **{name: spoiled(getattr(REFERENCE, name))}))
    with pytest.raises(
        StartupError, match=f"on cpu: the kernel {name} differs .*THINKGATE_REFERENCE_KERNELS={name} "
    ):
        serve_on(kernels, config, monkeypatch)


@pytest.mark.parametrize("name", ["delta_rule", "sigmoid_multiply"])
def test_the_kernels_of_a_hybrid_model_are_checked_too(hybrid, monkeypatch, name):
    test_a_wrong_kernel_stops_start_up_and_is_named_with_a_way_round(hybrid, monkeypatch, name)


@pytest.mark.parametrize("name", ["store_rows", "score_entries", "attend_latents", "mix_streams"])
def test_a_worker_finishes_its_forward_and_then_names_a_wrong_kernel(v4, monkeypatch, name):
    wrong = (lambda *_: None) if name == "store_rows" else spoiled(getattr(REFERENCE, name))
    kernels = checked(replace(REFERENCE, **{name: wrong}))
    monkeypatch.setattr(suite, "cpu_kernels", lambda _: kernels)
    model = load(v4)
    worker = Worker(model, Platform(torch.device("cpu")))
    worker.execute(CheckKernels(True))
    model.forward(make_batch([(0, 0, list(range(20)))]))
    with pytest.raises(StartupError, match=f"the kernel {name} differs"):
        worker.execute(CheckKernels(False))


def test_a_state_that_is_not_kept_stops_start_up(hybrid, monkeypatch):
    def forgetful(projected, gates, params, cache, metadata):
        return REFERENCE.delta_rule(
            projected, gates, params, replace(cache, states=cache.states.clone()), metadata
        )

    config = replace(hybrid, max_model_len=64, max_num_batched_tokens=60)
    with pytest.raises(StartupError, match="the kernel delta_rule differs"):
        serve_on(checked(replace(REFERENCE, delta_rule=forgetful)), config, monkeypatch)


def test_a_kernel_that_cannot_launch_is_named_too(config, monkeypatch):
    def attend(*_):
        raise RuntimeError("out of resource: shared memory")

    with pytest.raises(StartupError, match=r"the kernel attend failed \(RuntimeError: out of resource"):
        serve_on(checked(replace(REFERENCE, attend=attend)), config, monkeypatch)


def test_the_way_round_puts_references_in_place_of_the_named_kernels_alone():
    kernels = triton_kernels(GPU, "attend, sample")
    assert (kernels.attend, kernels.plan_attention, kernels.sample) == (
        REFERENCE.attend,
        REFERENCE.plan_attention,
        REFERENCE.sample,
    )
    assert (
        kernels.add_norm != REFERENCE.add_norm
        and not kernels.graphable
        and "torch for attend, sample" in kernels.name
    )
    with pytest.raises(StartupError, match="names 'atend'; the kernels are add_norm"):
        triton_kernels(GPU, "atend")
