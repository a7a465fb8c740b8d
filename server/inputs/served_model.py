"""The served model's text side: its tokenizer, vocabulary and chat templates. Safe to use from any thread."""

from __future__ import annotations

import logging
import random
from dataclasses import dataclass, field, replace
from typing import Any

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.protocol import EngineInfo
from thinkgate.grammar.tools import detect_call_format, find_call_format
from thinkgate.grammar.tools.formats import DESCRIBED
from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.errors import ApiError, too_long
from thinkgate.server.inputs.chat_template import ChatTemplate, RenderedPrompt
from thinkgate.server.inputs.control_tokens import ControlTokens, encode_text, unescape
from thinkgate.server.inputs.images import ImageTokenizer
from thinkgate.server.inputs.request import Conversation
from thinkgate.server.inputs.turn_markup import TurnMarkup
from thinkgate.server.settings import Settings

logger = logging.getLogger(__name__)

_NO_TEMPLATE = "This model has no chat template; use /v1/completions, or serve it with --chat-template."
# Some templates take quadratic time in the number of messages.
MAX_MESSAGES = 10_000
_SLICE = 1 << 16


@dataclass(frozen=True)
class ServedModel:
    settings: Settings
    vocabulary: Vocabulary
    seeds: random.Random
    call_format: str
    template: ChatTemplate | None = None
    tool_template: ChatTemplate | None = None
    """The checkpoint's `tool_use` template, if it has one."""
    markup: TurnMarkup = field(default_factory=TurnMarkup)
    control_tokens: ControlTokens | None = None
    """None if messages may hold control tokens."""
    max_model_len: int = 0
    """This and the fields below are settled by the engine, which starts beside this."""
    images: ImageTokenizer | None = None
    """None if the model takes no images."""
    image_obstacle: str = ""
    """Why a model that could see does not."""

    @classmethod
    def load(cls, settings: Settings) -> ServedModel:
        form, source = settings.engine.reasoning, settings.chat_template
        checkpoint = Checkpoint(settings.engine.model, settings.folder, settings.engine.hf_overrides)
        vocabulary, seeds = checkpoint.vocabulary(form), random.Random(settings.seed)
        # Some checkpoints are saved with the settings of their training run.
        vocabulary.tokenizer.no_truncation()
        vocabulary.tokenizer.no_padding()
        if source is None:
            logger.warning(_NO_TEMPLATE)
            return cls(settings, vocabulary, seeds, settings.call_format)
        control_tokens = None if settings.allow_control_tokens else ControlTokens(vocabulary)
        calls, tool_source = (
            find_call_format(settings.call_format),
            _tool_source(checkpoint.tokenizer, source),
        )
        if tool_source and calls is DESCRIBED:
            calls = detect_call_format(tool_source)

        def compiled(text: str) -> ChatTemplate:
            defaults = settings.template_defaults
            return ChatTemplate(checkpoint.tokenizer, text, form, calls, defaults, control_tokens)

        template = compiled(source)
        tool_template = compiled(tool_source) if tool_source and calls is not DESCRIBED else None
        markup = TurnMarkup.probe(template.apply, vocabulary, form)
        return cls(settings, vocabulary, seeds, calls.name, template, tool_template, markup, control_tokens)

    def started(self, info: EngineInfo) -> ServedModel:
        images = ImageTokenizer(info.image_layout, self.vocabulary) if info.image_layout else None
        return replace(
            self, max_model_len=info.max_model_len, images=images, image_obstacle=info.image_obstacle
        )

    def check_count(self, items: object, param: str) -> None:
        """Messages or tools that cannot fit are not even read."""
        count = len(items) if isinstance(items, list) else 0
        if count > MAX_MESSAGES:
            raise ApiError(f"{param} has {count} entries, and the most is {MAX_MESSAGES}.", param)
        if count >= self.max_model_len:
            raise too_long(self.max_model_len, f"{param} has {count} entries", param)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.settings.names:
            message = f"The model {name!r} does not exist; this server has {self.settings.names[0]!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def render(self, conversation: Conversation) -> RenderedPrompt:
        template = (self.tool_template if conversation.tools else None) or self.template
        if template is None:
            raise ApiError(_NO_TEMPLATE, conversation.param, code="template_error")
        if not (conversation.images and self.images):
            return template.render(conversation)
        messages = [conversation.images.without_breaks(message) for message in conversation.messages]
        rendered = template.render(replace(conversation, messages=messages))
        text, images = conversation.images.resolve(rendered.text, self.images.layout.placeholder)
        return replace(rendered, text=text, images=images)

    def encode_rendered(self, prompt: RenderedPrompt, param: str, max_tokens: int = 0) -> list[int]:
        self._check_length(unescape(prompt.text), param, max_tokens)
        if self.control_tokens:
            token_ids = self.control_tokens.encode(prompt.text)
        else:
            token_ids = encode_text(self.vocabulary.tokenizer, prompt.text)
        return (
            self.images.expand(token_ids, prompt.images, param)
            if prompt.images and self.images
            else token_ids
        )

    def encode(self, text: str, param: str, add_special_tokens: bool, max_tokens: int = 0) -> list[int]:
        """A raw prompt, in which control tokens are such."""
        self._check_length(text, param, max_tokens)
        return encode_text(self.vocabulary.tokenizer, text, add_special_tokens)

    def _check_length(self, text: str, param: str, max_tokens: int) -> None:
        """Bounds the tokenizer's work, however long the text, by the context or a larger `max_tokens`."""
        # A cut between slices may cost a token or two, so only a clear excess is refused here.
        limit, count = max(2 * self.max_model_len, max_tokens), 0
        for start in range(0, len(text) if len(text) > max(4 * _SLICE, 4 * limit) else 0, _SLICE):
            count += len(encode_text(self.vocabulary.tokenizer, text[start : start + _SLICE]))
            if count > limit:
                raise too_long(self.max_model_len, f"over {count} tokens", param)


def _tool_source(tokenizer: Any, source: str) -> str | None:
    """An operator's own template is used with tools too."""
    named = tokenizer.chat_template
    is_own = isinstance(named, dict) and named.get("default", "").split() == source.split()
    return named.get("tool_use") if is_own else None
