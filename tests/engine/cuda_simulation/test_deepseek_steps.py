"""A few layers of DeepSeek's models at their published widths, as rank 0 of 8 on an H100 that is not there."""

import pytest

from tests.support.published import V4_FLASH, V32, save_holes, v3_tensors, v4_tensors
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams

fake_backend = pytest.importorskip("tests.support.fake_backend")

V4 = V4_FLASH | {
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128, 0],
    "num_hash_layers": 1,
    "n_routed_experts": 8,
}
SPARSE = V32 | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}
AROUND_THE_LAYERS = 130
"""The operations of the embedding, the plans, the LM head, the sampler and the MTP head with its own layer."""


@pytest.mark.parametrize(
    ("config", "tensors", "tuned"),
    [
        (V4, v4_tensors, False),
        pytest.param(V4, v4_tensors, True, marks=pytest.mark.slow),
        pytest.param(SPARSE, v3_tensors, True, marks=pytest.mark.slow),
    ],
    ids=["V4", "V4 tuned", "V3.2 tuned"],
)
def test_a_step_with_mtp_is_a_few_graphs_that_never_wait_and_nothing_compiles_late(
    tmp_path, config, tensors, tuned
):
    drafts, script = (
        SpeculativeConfig("mtp", num_speculative_tokens=1, adaptive=False),
        tuned and (lambda *_: 1.0),
    )
    limits = {"max_num_seqs": 32, "max_num_batched_tokens": 300 if tuned else 32, "tensor_parallel_size": 8}
    with fake_backend.FakeBackendGpu("H100", script or None) as gpu:
        core = gpu.start(
            EngineConfig(save_holes(tmp_path, config, tensors(config)), speculative=drafts, **limits)
        )
        for number in range(32):
            core.requests.add(
                EngineCoreRequest(str(number), [70 + number] * (3 if number else 200), 900, SamplingParams())
            )
        for _ in range(20):
            gpu.counts.clear()
            core.step(lambda outputs, stats: None)
        running = len(core.scheduler.running)
        core.requests.close()
    assert running == 32 and "; CUDA graphs" in core.info.summary
    assert gpu.counts["graphs"] <= 5 and gpu.counts["launches"] <= 20
    assert gpu.counts["operations"] <= 2 * 40 + AROUND_THE_LAYERS
