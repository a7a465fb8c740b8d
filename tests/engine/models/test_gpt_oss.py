"""A tiny gpt-oss in the published layout, against transformers on the weights that its files stand for."""

import pytest
import torch

from tests.support.decoders import load, make_batch, random_texts, reference_logits, served_logits
from tests.support.families import edit_tensors
from tests.support.kernels import DEVICE, TRITON
from tests.support.published import save_gpt_oss
from tests.support.ranks import on_ranks
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.dispatch import CPU_KERNELS_VARIABLE
from thinkgate.engine.modeling.config import unsupported


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt_oss")
    return folder, save_gpt_oss(folder / "mxfp4", folder / "floats")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kernels", ["", "torch"], ids=["C", "torch"])
@pytest.mark.parametrize("weights", ["mxfp4", "floats"])
def test_logits_match_under_uneven_chunks_and_rejected_drafts(tiny, monkeypatch, weights, kernels, ranks):
    monkeypatch.setenv(CPU_KERNELS_VARIABLE, kernels)
    (folder, reference), texts = tiny, random_texts()

    def run(shard):
        return served_logits(load(folder / weights, shard=shard, implementation="thinkgate"), texts)

    for logits in on_ranks(ranks, run):
        torch.testing.assert_close(logits, reference_logits(reference, texts), atol=1e-3, rtol=1e-3)


def test_logits_match_on_the_triton_kernels(tmp_path, monkeypatch):
    shape = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": 3}
    reference = save_gpt_oss(tmp_path / "mxfp4", tmp_path / "floats", intermediate_size=32, **shape)
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: TRITON)
    model, texts = load(tmp_path / "mxfp4", DEVICE), random_texts([6])
    logits = model.logits(model.forward(make_batch([(0, 0, texts[0])], 1, DEVICE)))[:-1].cpu()
    torch.testing.assert_close(logits, reference_logits(reference, texts), atol=1e-3, rtol=1e-3)


def test_a_checkpoint_without_its_sinks_is_refused(tmp_path):
    save_gpt_oss(tmp_path / "mxfp4", tmp_path / "floats")
    edit_tensors(tmp_path / "mxfp4", lambda each: {name: each[name] for name in each if "sinks" not in name})
    with pytest.raises(StartupError, match=r"no tensor model\.layers\.0\.self_attn\.sinks"):
        load(tmp_path / "mxfp4")


def test_experts_in_another_format_are_left_to_the_transformers_backend(tiny):
    overrides = {"quantization_config": {"quant_method": "fp8"}}
    assert "'fp8'" in unsupported(Checkpoint.find(str(tiny[0] / "floats"), hf_overrides=overrides).config)
