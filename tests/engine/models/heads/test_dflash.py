import pytest
import torch

from tests.support.block_drafters import MASK_TOKEN, ROWS, TinyBlockDrafter, load_pair
from tests.support.decoders import make_batch, random_texts
from tests.support.families import edit_config, edit_tensors, save, tiny_model
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.models.heads.dflash_config import DFlashSettings

TEXT = random_texts([30])[0]
SCALES = {"input_embedding_scale": 2.0, "output_multiplier": 0.7, "final_logit_softcapping": 1.5}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    hf_model = tiny_model("qwen3")
    return hf_model, save(hf_model, tmp_path_factory.mktemp("qwen3"))


def assert_drafts_match(target, model, reference, tolerance=1e-3):
    """As the engine drives it: after rejected drafts, with padding, and behind a block that is cut short."""
    for start, anchor in ((0, 9), (9, 10), (10, 24)):
        batch = make_batch([(2, start, [5] * (anchor - start)), (1, start, [*TEXT[start:anchor], 7, 7])], 1)
        model.store_context(batch, target.forward(batch))
        block = [TEXT[anchor]] + [MASK_TOKEN] * (ROWS - 1)
        states = model.forward(make_batch([(2, anchor, block[:2]), (1, anchor, block)], 1))
        states = states[2 + model.block.first_draft_row : -1]
        previous = TEXT[anchor : anchor + model.block.num_drafts]
        expected = reference.states(TEXT[: anchor + 1])
        logits = model.scorer(states, model.draft_logits(states))(slice(None), torch.tensor(previous))
        wanted = torch.stack(list(map(reference.logits, expected, previous)))
        torch.testing.assert_close(logits, wanted, atol=tolerance, rtol=tolerance)
        if reference.kind == "dspark":
            wanted = torch.stack(list(map(reference.confidence, expected, previous)))
            torch.testing.assert_close(
                model.confidence(states, torch.tensor(previous)), wanted, atol=1e-3, rtol=0
            )


@pytest.mark.parametrize(
    ("kind", "layout", "settings"),
    [
        ("dflash", "z-lab", {}),
        ("dflash", "z-lab", {"window": 6, "read": (2, -1, 1)}),
        ("dflash", "deepspec", {}),
        ("dflash", "speculators", {"window": 3, "sliding_window_non_causal": True}),
        ("dflash2", "z-lab", {"window": 7, "causal": False, **SCALES}),
        ("dflash2", "speculators", {}),
        ("dspark", "z-lab", {}),
        ("dspark", "deepspec", {"markov_head_type": "gated"}),
        ("dspark", "speculators", {}),
        ("dspark", "speculators", {"sample_from_anchor": True}),
    ],
    ids=str,
)
def test_drafts_follow_each_published_config(tmp_path, qwen3, kind, layout, settings):
    reference = TinyBlockDrafter(tmp_path, qwen3[0], kind, layout, **settings)
    assert_drafts_match(*load_pair(qwen3[1], tmp_path), reference)


def test_it_reads_the_layers_of_a_target_on_the_transformers_backend(tmp_path):
    hf_model = tiny_model("olmo3")
    reference = TinyBlockDrafter(tmp_path / "drafter", hf_model)
    assert_drafts_match(*load_pair(save(hf_model, tmp_path), tmp_path / "drafter"), reference)


def test_a_partial_rope_that_was_copied_from_the_target_rotates_the_whole_head(tmp_path, qwen3):
    reference = TinyBlockDrafter(tmp_path, qwen3[0])
    inherited = {"partial_rotary_factor": 0.25, "mrope_section": [1, 0, 0], "mrope_interleaved": True}
    edit_config(tmp_path, rope_parameters=reference.backbone.config.rope_parameters | inherited)
    assert_drafts_match(*load_pair(qwen3[1], tmp_path), reference)


def test_its_matrices_can_be_rounded(tmp_path, qwen3):
    reference = TinyBlockDrafter(tmp_path, qwen3[0], layout="deepspec")
    assert_drafts_match(*load_pair(qwen3[1], tmp_path, quantization="int8"), reference, 0.3)


def test_a_config_that_names_no_layers_reads_z_labs_default(tmp_path, qwen3):
    TinyBlockDrafter(tmp_path, qwen3[0])
    changes = {"num_hidden_layers": 5, "layer_types": None, "num_target_layers": 36}
    edit_config(tmp_path, dflash_config={"mask_token_id": 3}, **changes)
    assert DFlashSettings.read(Checkpoint.find(str(tmp_path))).aux_layers == (2, 10, 18, 26, 34)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"hidden_size": 48}, "hidden size of 48, and the target's is 32"),
        ({"vocab_size": 500}, "vocabulary size of 500, and the target's is 384"),
        ({"target_layer_ids": [1, 17]}, r"layers \[1, 17\], and the target has 4"),
        ({"target_layer_ids": [1]}, r"fc.weight of shape \[32, 64\]"),
        ({"target_layer_ids": None}, "gives no target_layer_ids"),
        ({"mask_token_id": None}, "gives no mask_token_id"),
        ({"mask_token_id": 999}, "mask_token_id 999"),
        ({"block_size": 0}, "no room for a draft"),
        ({"markov_head_type": "rnn"}, "markov_head_type is 'rnn'"),
        ({"projector_type": "domino"}, "projector_type is 'domino'"),
        ({"model_type": "gemma4"}, "type 'gemma4'"),
        ({"architectures": ["DFlash2DraftModel"]}, "gives no conv_kernel_size"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "not that of DFlash"),
        ({"dflash_config": "yes"}, "Cannot use"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_with_the_reason(tmp_path, qwen3, change, complaint):
    TinyBlockDrafter(tmp_path, qwen3[0], "dspark", "deepspec")
    edit_config(tmp_path, **change)
    with pytest.raises(StartupError, match=complaint):
        load_pair(qwen3[1], tmp_path)


def test_a_tensor_that_would_go_unread_is_refused(tmp_path, qwen3):
    TinyBlockDrafter(tmp_path, qwen3[0])
    edit_tensors(tmp_path, lambda tensors: tensors | {"prefix_gru.weight": torch.zeros(2)})
    with pytest.raises(StartupError, match=r"prefix_gru\.weight"):
        load_pair(qwen3[1], tmp_path)
