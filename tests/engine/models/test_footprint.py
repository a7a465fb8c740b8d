"""The memory check against what a load really holds, and at published sizes with nothing downloaded."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from tests.support.decoders import MIXTURE, save_tiny
from tests.support.families import save, tiny_model
from tests.support.kernels import TRITON
from tests.support.published import V4_FLASH, gpt_oss_tensors, save_gpt_oss, save_holes, v4_tensors
from tests.support.weight_formats import SCHEMES, quantized_copy
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, SpeculativeConfig, StartupError
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.shard import Shard
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.deepseek.model import DeepseekModel
from thinkgate.engine.models.footprint import Footprint
from thinkgate.engine.models.hf.linears import Linears
from thinkgate.engine.models.hf.loader import read_pretrained, text_model_class
from thinkgate.engine.models.llama import LlamaModel
from thinkgate.engine.startup import memory
from thinkgate.engine.startup.load import build_core

LARGER = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}


@pytest.fixture
def options(monkeypatch):
    """Matrices are laid out as for a GPU. The tiny checkpoints have smaller FP8 blocks than any published one."""
    monkeypatch.setattr("thinkgate.engine.models.footprint._FP8_BLOCK", 32)
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: TRITON)
    return lambda shard: LoadOptions(torch.device("cpu"), torch.bfloat16, 8, shard=shard)


def held_bytes(root):
    """Of every tensor that can be reached, short of going through modules and classes."""
    storages, seen, pending = {}, set(), [root]
    while pending:
        each = pending.pop()
        if id(each) in seen or isinstance(each, type | type(gc)):
            continue
        seen.add(id(each))
        if type(each) in (torch.Tensor, torch.nn.Parameter):
            storages[each.untyped_storage().data_ptr()] = (
                0 if each.is_meta else each.untyped_storage().nbytes()
            )
        else:
            pending += (
                getattr(each, "__closure__", None) or ()
                if hasattr(each, "__code__")
                else gc.get_referents(each)
            )
    return sum(storages.values())


@pytest.mark.parametrize("scheme", ["W4A16", "AWQ", "GPTQ", "NVFP4", "MXFP4"])
def test_a_native_model_takes_what_was_foreseen(tmp_path, options, scheme):
    save_tiny(tmp_path / "plain", "qwen3_moe", **MIXTURE | LARGER | {"num_experts": 2, "vocab_size": 136})
    checkpoint, whole = Checkpoint.find(str(quantized_copy(tmp_path / "plain", scheme))), options(Shard())
    foreseen = Footprint(checkpoint, whole).weight_bytes(None)
    assert held_bytes(LlamaModel(checkpoint, whole)) == pytest.approx(foreseen, rel=0.03)


def test_gpt_oss_takes_what_was_foreseen(tmp_path, options):
    save_gpt_oss(tmp_path / "mxfp4", tmp_path / "floats", **LARGER)
    checkpoint, whole = Checkpoint.find(str(tmp_path / "mxfp4")), options(Shard())
    foreseen = Footprint(checkpoint, whole).weight_bytes(None)
    assert held_bytes(LlamaModel(checkpoint, whole)) == pytest.approx(foreseen, rel=0.05)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("family", "scheme"), [("gpt_oss", "gpt-oss"), ("deepseek_v4", "DeepSeek-V4")])
def test_a_rank_of_the_transformers_backend_takes_what_was_foreseen(tmp_path, options, family, scheme, ranks):
    plain = save(tiny_model(family, **LARGER), tmp_path / "plain")
    checkpoint, rank = Checkpoint.find(str(quantized_copy(plain, scheme))), options(Shard(0, ranks))
    rank = replace(rank, implementation="transformers")
    hf_model = read_pretrained(*text_model_class(checkpoint.config), Weights(checkpoint, rank), Linears(rank))
    foreseen = Footprint(checkpoint, rank).weight_bytes(None) / ranks
    assert held_bytes(hf_model) == pytest.approx(foreseen, rel=0.07)


@pytest.mark.parametrize(
    ("family", "scheme"), [("deepseek_v32", "FP8 in blocks"), ("deepseek_v4", "DeepSeek-V4")]
)
def test_a_rank_of_a_deepseek_model_takes_what_was_foreseen(tmp_path, options, family, scheme):
    plain = save(tiny_model(family, **LARGER | {"q_lora_rank": 128}), tmp_path / "plain")
    checkpoint, rank = Checkpoint.find(str(quantized_copy(plain, scheme))), options(Shard(0, 2))
    model, footprint = DeepseekModel(checkpoint, rank), Footprint(checkpoint, rank)
    assert held_bytes(model) == pytest.approx(footprint.weight_bytes(None) / 2, rel=0.07)
    lasting = [spec.row_bytes // spec.ratio for spec in model.traits.cache_specs if not spec.window]
    assert footprint.kv_bytes_per_token == 2 * sum(lasting)


@pytest.fixture
def gpt_oss_120b(tmp_path, monkeypatch):
    """On a hub that gives its config and its headers, and fails the test if it is asked for the weights."""
    config = AutoConfig.for_model("gpt_oss", quantization_config=SCHEMES["gpt-oss"][0])
    config.save_pretrained(tmp_path)
    tensors = gpt_oss_tensors(config)
    header = SimpleNamespace(
        tensors={name: SimpleNamespace(dtype=d, shape=s) for name, (d, *s) in tensors.items()}
    )

    def download(*_, allow_patterns, **__):
        assert "*.safetensors" not in allow_patterns, "the download began"
        return tmp_path

    metadata = SimpleNamespace(files_metadata={"model.safetensors": header})
    monkeypatch.setattr("huggingface_hub.get_safetensors_metadata", lambda *_, **__: metadata)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return "openai/gpt-oss-120b"


@pytest.mark.parametrize(("ranks", "need"), [(1, r"60\.\d"), (4, r"15\.\d")])
def test_what_cannot_fit_is_refused_before_its_download(gpt_oss_120b, monkeypatch, ranks, need):
    monkeypatch.setattr(memory, "available_bytes", lambda config, platform: 12 << 30)
    with pytest.raises(StartupError, match=f"need {need} GiB"):
        build_core(EngineConfig(gpt_oss_120b, device="cpu", dtype="bfloat16", tensor_parallel_size=ranks))


def test_a_packed_model_is_not_its_own_draft(gpt_oss_120b):
    with pytest.raises(StartupError, match="--draft self would be no faster"):
        build_core(EngineConfig(gpt_oss_120b, device="cpu", speculative=SpeculativeConfig("self")))


def test_an_mtp_head_counts_whole_on_rank_0(tmp_path, monkeypatch):
    """A layer's FP4 experts take 3.2 GiB, of which a rank has an eighth."""
    monkeypatch.setattr(memory, "available_bytes", lambda config, platform: 1 << 30)
    config = V4_FLASH | {"num_hidden_layers": 1}
    model, mtp = save_holes(tmp_path, config, v4_tensors(config)), SpeculativeConfig("mtp")
    with pytest.raises(StartupError, match=r"and its draft need 4\.\d GiB"):
        build_core(
            EngineConfig(model, device="cpu", dtype="bfloat16", tensor_parallel_size=8, speculative=mtp)
        )
