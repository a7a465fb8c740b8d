"""A small byte-level tokenizer, built offline, with whatever added tokens a test needs."""

import itertools

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from thinkgate.reasoning.vocabulary import Vocabulary

CONTROL = ("<|im_end|>", "<|endoftext|>", "<|im_start|>")
QWEN_ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# Chosen so that markers and JSON can be cut in awkward places.
WORDS = (
    *("</", " </", "think", "th", "ink", ">{", ">\n\n", ">`", ">{{", '>{"', ".</", "\n\n", "  ", " {", "```"),
    *(
        '{"',
        '":',
        '",',
        '"}',
        ' "',
        "{{",
        "}}",
        "json",
        "name",
        "age",
        "true",
        "false",
        "null",
        " the",
        "Step",
    ),
)


def build_tokenizer(added=QWEN_ADDED, control=(), words=WORDS):
    """`added` tokens are text, as Qwen's `</think>` is. `control` tokens are special, as `CONTROL` are."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocab = {letter: index for index, letter in enumerate(sorted(split.alphabet()))}
    merges = []
    for word in words:
        ((spelled, _),) = split.pre_tokenize_str(word)
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in vocab:
                vocab[spelled[:end]] = len(vocab)
                merges.append((spelled[: end - 1], spelled[end - 1]))
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = split
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in (*CONTROL, *control)])
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in added])
    return tokenizer


def build_deepseek_tokenizer():
    """With the flags of DeepSeek-V4's own, in which the turn markers are not special."""
    added = ("<think>", "</think>", "｜DSML｜", "<｜User｜>", "<｜Assistant｜>")
    return build_tokenizer(added, ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"))


def build_vocabulary(added=QWEN_ADDED, control=(), as_text=()):
    """Padded to a multiple of 64, as real models are."""
    tokenizer = build_tokenizer(added, control)
    stops = [tokenizer.token_to_id(text) for text in CONTROL[:2]]
    return Vocabulary.from_tokenizer(tokenizer, stops, (tokenizer.get_vocab_size() // 64 + 1) * 64, as_text)


def spell(vocabulary, text, chance):
    """One of the many tokenizations of `text`, at random. Added tokens stay whole."""
    added = set(vocabulary.added.values())
    ordinary = {piece: token for token, piece in enumerate(vocabulary.pieces) if piece and token not in added}
    tokens = []
    for is_added, group in itertools.groupby(vocabulary.encode(text), added.__contains__):
        run = list(group)
        rest = b"" if is_added else b"".join(vocabulary.pieces[token] for token in run)
        tokens += run if is_added else ()
        while rest:
            sizes = [size for size in range(1, 9) if rest[:size] in ordinary]
            size = chance.choice([*sizes, sizes[-1], sizes[-1]])
            tokens.append(ordinary[rest[:size]])
            rest = rest[size:]
    return tokens
