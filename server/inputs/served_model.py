"""The served model's text side: its tokenizer, vocabulary and chat template. Safe to use from any thread."""

from __future__ import annotations

import random
from dataclasses import dataclass

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.grammar.tools import find_call_format
from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.errors import ApiError, too_long
from thinkgate.server.inputs.chat_template import ChatTemplate, RenderedPrompt
from thinkgate.server.inputs.request import Conversation
from thinkgate.server.settings import Settings

_SLICE = 1 << 16


@dataclass(frozen=True)
class ServedModel:
    settings: Settings
    vocabulary: Vocabulary
    template: ChatTemplate | None
    seeds: random.Random
    max_model_len: int = 0
    """Settled by the engine, which starts beside this."""

    @classmethod
    def load(cls, settings: Settings) -> ServedModel:
        engine = settings.engine
        checkpoint = Checkpoint(engine.model, settings.folder)
        vocabulary = checkpoint.vocabulary(engine.reasoning)
        # Some checkpoints are saved with the settings of their training run.
        vocabulary.tokenizer.no_truncation()
        vocabulary.tokenizer.no_padding()
        source, calls, template = settings.chat_template, find_call_format(settings.call_format), None
        if source is not None:
            template = ChatTemplate(
                checkpoint.tokenizer, source, engine.reasoning, calls, settings.template_defaults
            )
        return cls(settings, vocabulary, template, random.Random(settings.seed))

    def check_turns(self, turns: object, param: str) -> None:
        """Some templates take quadratic time, so a conversation that cannot fit is not even read."""
        if isinstance(turns, list) and len(turns) >= self.max_model_len:
            raise too_long(self.max_model_len, f"{len(turns)} messages", param)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.settings.names:
            message = f"The model {name!r} does not exist; this server has {self.settings.names[0]!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def render(self, conversation: Conversation) -> RenderedPrompt:
        if self.template is None:
            message = (
                "This model has no chat template; use /v1/completions, or serve it with --chat-template."
            )
            raise ApiError(message, conversation.param, code="template_error")
        return self.template.render(conversation)

    def encode(self, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
        """The work is bounded by the context length, however long the text."""
        if len(text) > max(4 * _SLICE, 8 * self.max_model_len):
            count = 0
            for start in range(0, len(text), _SLICE):
                count += len(self._encode(text[start : start + _SLICE], False))
                # A cut between slices may cost a token or two, so only a clear excess is refused here.
                if count > 2 * self.max_model_len:
                    raise too_long(self.max_model_len, f"over {count} tokens", param)
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        (encoding,) = self.vocabulary.tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        return ids
