"""Loads a checkpoint's tokenizer, and makes sure that it gives back the text that it is given."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinkgate.engine.config import StartupError
from thinkgate.reasoning.vocabulary import Vocabulary

if TYPE_CHECKING:
    from thinkgate.engine.checkpoint import Checkpoint

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tekken.json")
_PROBE = 'Two words,\n\n  then {"Key": [10, true]}.'


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    """`config` is needed where the checkpoint's own names a model type that transformers lacks."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = checkpoint.folder
    if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        return _from_tekken(folder / "tekken.json")
    # Before 5.22, transformers rebuilds such a tokenizer as SentencePiece's, which then drops every space.
    declared = checkpoint.document("tokenizer_config.json").get("tokenizer_class")
    if declared in ("LlamaTokenizer", "LlamaTokenizerFast") and (folder / "tokenizer.json").exists():
        from tokenizers import Tokenizer, decoders

        if isinstance(Tokenizer.from_file(str(folder / "tokenizer.json")).decoder, decoders.ByteLevel):
            return PreTrainedTokenizerFast.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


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
