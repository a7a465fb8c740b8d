"""Loads a checkpoint's tokenizer, and makes sure that it gives back the text that it is given."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinkgate.engine.config import StartupError
from thinkgate.reasoning.vocabulary import Vocabulary

if TYPE_CHECKING:
    from thinkgate.engine.checkpoint import Checkpoint

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tekken.json")
_READ_AS_STORED = ("PreTrainedTokenizer", "TokenizersBackend")
_PROBE = 'Two words,\n\n  then {"Key": [10, true]}.'


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    """`config` is needed where the checkpoint's own names a model type that transformers lacks."""
    from tokenizers import Tokenizer, decoders
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder, path = checkpoint.folder, checkpoint.file("tokenizer.json")
    if not path and (tekken := checkpoint.file("tekken.json")):
        return _from_tekken(tekken)
    declared = str(checkpoint.document("tokenizer_config.json").get("tokenizer_class")).removesuffix("Fast")
    stored = Tokenizer.from_file(str(path)) if path and declared not in _READ_AS_STORED else None
    byte_level = stored if stored and isinstance(stored.decoder, decoders.ByteLevel) else None
    if byte_level and declared == "LlamaTokenizer":
        # Before 5.22, transformers rebuilds such a tokenizer as SentencePiece's, which then drops every space.
        return PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if byte_level and type(tokenizer).__name__ == declared:
        # A class splits text by its own first model's rules, which later models that name it have changed. Where
        # transformers chose another class, it is correcting a family whose files are known to be wrong.
        tokenizer.backend_tokenizer.normalizer = byte_level.normalizer
        tokenizer.backend_tokenizer.pre_tokenizer = byte_level.pre_tokenizer
    return tokenizer


def check_round_trip(model: str, vocabulary: Vocabulary) -> None:
    """By the bytes that replies and grammars are built from. SentencePiece may add a space in front."""
    tokens = vocabulary.encode(_PROBE)
    if max(tokens, default=0) >= len(vocabulary):
        raise StartupError(
            f"The tokenizer of {model!r} gives the id {max(tokens)}, and the model has {len(vocabulary)} tokens; "
            "put the model's own tokenizer files in its folder."
        )
    text = b"".join(vocabulary.pieces[token] for token in tokens).decode(errors="replace")
    if text.removeprefix(" ") != _PROBE:
        raise StartupError(
            f"The tokenizer of {model!r} turns {_PROBE!r} into {text!r}, so prompts and replies would be garbled; "
            "upgrade transformers, or check tokenizer_class in its tokenizer_config.json."
        )


def _from_tekken(path: Path) -> Any:
    """Mistral's own format. AutoTokenizer would want mistral-common for it, and give no `tokenizers` backend."""
    from tokenizers import processors
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path))
    start = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[tokenizer.bos_token, "$A"], special_tokens=[start]
    )
    return tokenizer
