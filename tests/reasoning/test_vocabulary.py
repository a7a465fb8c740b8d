from tokenizers import Tokenizer, decoders, models

from tests.support.tokenizer import build_vocabulary
from thinkgate.reasoning.vocabulary import Vocabulary

TEXT = 'größe 東京 🦊 </think> {"a":\t1}\n'


def test_the_pieces_of_a_byte_level_tokenizer_join_to_the_text():
    vocabulary = build_vocabulary()
    assert b"".join(vocabulary.pieces[token] for token in vocabulary.encode(TEXT)).decode() == TEXT


def test_sentence_piece_spaces_and_fallback_bytes_are_decoded():
    tokenizer = Tokenizer(models.BPE({"▁the": 0, "<0xE6>": 1, "</s>": 2}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    assert Vocabulary.from_tokenizer(tokenizer, [2], size=4).pieces == (b" the", b"\xe6", b"</s>", b"")


def test_turn_markers_are_control_tokens_and_reasoning_markers_are_text_however_they_are_flagged():
    vocabulary = build_vocabulary(
        added=("<｜User｜>",), control=("[/THINK]", "[INST]"), as_text=("[/THINK]",)
    )
    control = {text for text, token in vocabulary.added.items() if token in vocabulary.control}
    assert {"<｜User｜>", "[INST]", "<|im_start|>"} <= control
    assert "[/THINK]" not in control
