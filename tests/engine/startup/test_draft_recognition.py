import pytest

from tests.support.block_drafters import ROWS, TinyBlockDrafter
from tests.support.families import edit_config, edit_tensors, save, tiny_model
from tests.support.heads import TinyEagle3, TinyMtp
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import LOOKUP_ONLY, SpeculativeConfig, StartupError
from thinkgate.engine.spec_decode.methods import AUTO, OWN_LENGTH
from thinkgate.engine.startup.draft_recognition import point_out_mtp, resolve


@pytest.fixture(scope="module")
def hf_model():
    return tiny_model("qwen3")


def resolved(folder, method=AUTO, length=OWN_LENGTH, target=None):
    target = Checkpoint("target", target or folder.parent)
    found = resolve(SpeculativeConfig(method, str(folder), None, length), target, None)
    return found.method, found.num_speculative_tokens


@pytest.mark.parametrize(
    ("kind", "layout", "expected"),
    [
        ("dflash", "z-lab", ("dflash", ROWS - 1)),
        ("dflash", "deepspec", ("dflash", ROWS)),
        ("dflash2", "speculators", ("dflash", ROWS - 1)),
        ("dspark", "deepspec", ("dspark", ROWS)),
        ("dspark", "speculators", ("dspark", ROWS - 1)),
    ],
)
def test_a_block_drafter_drafts_as_far_as_it_was_trained(tmp_path, hf_model, kind, layout, expected):
    TinyBlockDrafter(tmp_path, hf_model, kind, layout)
    assert resolved(tmp_path) == resolved(tmp_path, "dspark", 32) == expected
    assert resolved(tmp_path, length=2) == (expected[0], 2)


@pytest.mark.parametrize("style", ["eagle", "speculators"])
def test_an_eagle3_head_is_known_whatever_its_name(tmp_path, hf_model, style):
    TinyEagle3(tmp_path, hf_model, style=style)
    edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    assert resolved(tmp_path) == ("eagle3", 5)


def test_an_mtp_head_is_used_in_the_target_or_on_its_own(tmp_path):
    TinyMtp(tmp_path, "qwen3_moe", "qwen")
    assert resolved(tmp_path, target=tmp_path) == ("mtp", 5)
    assert resolved(tmp_path) == ("draft_model", 5)
    edit_tensors(tmp_path, lambda tensors: {name: each for name, each in tensors.items() if "mtp" in name})
    assert resolved(tmp_path) == ("mtp", 5)


def test_an_mtp_head_is_pointed_out_only_where_no_drafter_was_chosen(tmp_path, hf_model, caplog):
    TinyMtp(tmp_path / "with", "qwen3_moe", "qwen")
    with_head, without = (
        Checkpoint("with", tmp_path / "with"),
        Checkpoint("without", save(hf_model, tmp_path / "no")),
    )
    for speculative, target in (
        (None, with_head),
        (SpeculativeConfig("ngram"), with_head),
        (LOOKUP_ONLY, without),
    ):
        point_out_mtp(speculative, target)
    assert "MTP" not in caplog.text
    point_out_mtp(LOOKUP_ONLY, with_head)
    assert "with has an MTP head" in caplog.text


def test_any_other_model_is_a_draft_model(tmp_path, hf_model):
    folder = save(hf_model, tmp_path / "eagle3-dflash")
    assert resolved(folder, length=3) == resolved(folder, length=3, target=folder) == ("draft_model", 3)


def test_a_wrong_method_and_an_unknown_kind_are_refused_by_name(tmp_path, hf_model):
    TinyBlockDrafter(tmp_path, hf_model, "dflash2", "speculators")
    with pytest.raises(StartupError, match=r"is a DFlash 2 drafter.*use 'dflash'"):
        resolved(tmp_path, "eagle3")
    edit_config(tmp_path, speculators_model_type="peagle")
    with pytest.raises(StartupError, match="type 'peagle'"):
        resolved(tmp_path)
