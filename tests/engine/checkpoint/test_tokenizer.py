import base64
import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.checkpoints import save_tokenizer
from tests.support.tokenizer import build_tokenizer
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError


def find(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return Checkpoint.find(str(folder), weights=False)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_byte_level_tokenizer_that_is_declared_as_llamas_keeps_its_spaces(tmp_path, family):
    save_tokenizer(tmp_path)
    settings = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "<|im_end|>", "legacy": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    vocabulary, text = find(tmp_path, model_type=family).vocabulary(), "Step  the\nname é"
    assert vocabulary.encode(text) == build_tokenizer().encode(text).ids


@pytest.mark.parametrize(
    ("family", "declared"), [("qwen3_5_text", "Qwen2Tokenizer"), ("llama", "GPT2TokenizerFast")]
)
def test_the_files_own_rules_split_the_text_and_not_those_of_the_class_that_it_names(
    tmp_path, family, declared
):
    stored, text = build_tokenizer(), "हिन्दी 2024"
    words = pre_tokenizers.Split(Regex(r"[\p{L}\p{M}]+|\p{N}"), "isolated")
    stored.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    save_tokenizer(tmp_path, stored)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": declared}))
    loaded = find(tmp_path, model_type=family).tokenizer.backend_tokenizer
    assert loaded.pre_tokenizer.pre_tokenize_str(text) == stored.pre_tokenizer.pre_tokenize_str(text)


def test_a_sentencepiece_tokenizer_may_put_a_space_in_front(tmp_path):
    pieces = ["<|im_end|>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    save_tokenizer(tmp_path, tokenizer)
    assert find(tmp_path).vocabulary().encode("a") == [1, 2 + ord("a")]


@pytest.mark.parametrize(
    "normalizer", [normalizers.Replace(" ", ""), normalizers.Replace("\n", " "), normalizers.Lowercase()]
)
def test_a_tokenizer_that_changes_text_is_refused(tmp_path, normalizer):
    tokenizer = build_tokenizer()
    tokenizer.normalizer = normalizer
    save_tokenizer(tmp_path, tokenizer)
    with pytest.raises(StartupError, match=r"turns 'Two words.* into .*garbled"):
        find(tmp_path).vocabulary()


def test_a_tokenizer_with_ids_that_the_model_lacks_is_refused(tmp_path):
    save_tokenizer(tmp_path)
    with pytest.raises(StartupError, match="the model has 100 tokens"):
        find(tmp_path, vocab_size=100).vocabulary()


def test_tekken_json_alone_is_a_tokenizer(tmp_path):
    specials, pieces = ["<unk>", "<s>", "</s>", "<pad>", "[INST]"], [*(bytes([b]) for b in range(256)), b"ab"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 262, "default_num_special_tokens": 5},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(p).decode()} for n, p in enumerate(pieces)],
        "special_tokens": [{"rank": n, "token_str": s, "is_control": True} for n, s in enumerate(specials)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    vocabulary = find(tmp_path, model_type="mistral").vocabulary()
    assert vocabulary.tokenizer.encode("[INST]ab").ids == [1, 4, 261]
    assert vocabulary.end_of_turn == (2,) and 4 in vocabulary.control
