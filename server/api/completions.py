"""POST /v1/completions: a raw prompt in, its continuation out.

The text comes back as the model wrote it, markers and all. Only a constraint or a thinking budget brings in
the gate, and then the reasoning is returned apart, so that `text` is the answer alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from thinkgate.engine.protocol import Logprobs
from thinkgate.reasoning.formats import Phase, first_phase
from thinkgate.server.api.logprobs import ScoredToken, finite
from thinkgate.server.api.protocol import GenerationRequest
from thinkgate.server.api.structured_outputs import read_answer_format
from thinkgate.server.api.writer import ChoicesWriter
from thinkgate.server.errors import ApiError, Json, too_long
from thinkgate.server.inputs.processor import Prompt, check_options, check_token_ids, process_prompts
from thinkgate.server.inputs.request import RequestOptions
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.detokenizer import Utf8Decoder
from thinkgate.server.outputs.events import Delta
from thinkgate.server.outputs.processor import ProcessedRequest

_DEFAULT_MAX_TOKENS = 16
_MAX_ECHOED_LOGPROBS = 1 << 20


class CompletionRequest(GenerationRequest):
    refused: ClassVar[Mapping[str, str]] = {
        **GenerationRequest.refused,
        "suffix": "write the model's own fill-in-the-middle tokens in the prompt",
        "prompt_embeds": "send text or token ids",
        "tools": "use /v1/chat/completions",
    }

    prompt: Any
    max_tokens: int | None = Field(None, ge=-1)
    logprobs: int | None = Field(None, ge=0)
    echo: bool = False
    add_special_tokens: bool = True


def prepare(data: Json, model: ServedModel) -> CompletionWriter:
    body = CompletionRequest.read(data)
    prompt_only = body.max_tokens == 0
    if prompt_only and not body.echo:
        raise ApiError("max_tokens is 0, which returns nothing without echo.", "max_tokens")
    given = _listed(body.prompt)
    options = replace(
        body.options(),
        answer=read_answer_format(body),
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        logprobs_param="logprobs",
    )
    check_options(model, options, len(given))
    gated = options.answer.constraint is not None or body.thinking_token_budget not in (None, -1)
    texts, prompts = [], []
    for entry in given:
        text, tokens = _text_and_tokens(model, entry, body.add_special_tokens)
        phase = first_phase(model.settings.engine.reasoning, text) if gated else Phase.ANSWER
        texts.append(text)
        prompts.append(Prompt(tokens, phase, not gated, "prompt"))
    _check_echo_size(model, options, prompts)
    options = replace(
        options,
        max_tokens=_max_tokens(model, body, prompts, gated),
        output=replace(options.output, prompt_only=prompt_only),
    )
    echoes = {index: texts[index // body.n] for index in range(len(texts) * body.n) if body.echo}
    return CompletionWriter(
        model, body, process_prompts(model, prompts, options, options.answer.constraint), echoes
    )


def _max_tokens(
    model: ServedModel, body: CompletionRequest, prompts: list[Prompt], gated: bool
) -> int | None:
    if body.max_tokens is not None:
        return None if body.max_tokens == -1 else max(body.max_tokens, 1)
    # OpenAI's default is kept for plain text, but it would cut nearly every constrained answer.
    room = model.max_model_len - max(len(prompt.token_ids) for prompt in prompts)
    return None if gated else min(room, max(body.min_tokens, _DEFAULT_MAX_TOKENS))


def _check_echo_size(model: ServedModel, options: RequestOptions, prompts: list[Prompt]) -> None:
    """A prompt's logprobs arrive as fast as it is prefilled. One prompt of any length is always served."""
    if options.prompt_logprobs is not None:
        limit = max(model.max_model_len, _MAX_ECHOED_LOGPROBS // (options.prompt_logprobs + 1))
        if (count := options.n * sum(len(prompt.token_ids) for prompt in prompts)) > limit:
            message = (
                f"echo with logprobs covers {count} tokens, and the most is {limit}; send smaller batches."
            )
            raise ApiError(message, "echo")


def _listed(prompt: Any) -> list[Any]:
    def is_one(value: Any) -> bool:
        return isinstance(value, str) or (
            isinstance(value, list) and all(type(item) is int for item in value)
        )

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise ApiError("prompt must be a string, a list of token ids, or a list of either.", "prompt")


def _text_and_tokens(model: ServedModel, prompt: str | list[int], special: bool) -> tuple[str, list[int]]:
    if isinstance(prompt, str):
        text, tokens = prompt, model.encode(prompt, "prompt", special)
    else:
        text, tokens = None, prompt
    if len(tokens) >= model.max_model_len:
        raise too_long(model.max_model_len, f"{len(tokens)} tokens", "prompt")
    if text is None:
        check_token_ids(model, tokens, "prompt")
        text = b"".join(model.vocabulary.pieces[token] for token in tokens).decode(errors="replace")
    return text, tokens


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def __init__(
        self, model: ServedModel, body: CompletionRequest, processed: ProcessedRequest, echoes: dict[int, str]
    ) -> None:
        super().__init__(model, body, processed)
        self._echoes = echoes
        self._started: set[int] = set()
        self._offsets: dict[int, _TextOffsets] = {}

    def _text(self, delta: Delta, streamed: bool) -> Json:
        names = self._model.settings.reasoning_fields if delta.reasoning else ()
        fields: Json = {"text": delta.content, **dict.fromkeys(names, delta.reasoning)}
        if delta.index not in self._started:
            self._started.add(delta.index)
            fields["text"] = self._echoes.get(delta.index, "") + delta.content
            if self._body.return_token_ids:
                fields["prompt_token_ids"] = self.processed.requests[delta.index].prompt_token_ids
        return fields

    def _logprobs_of(self, delta: Delta, scored: list[ScoredToken]) -> Json:
        pieces = self._model.vocabulary.pieces
        if delta.index not in self._offsets:
            self._offsets[delta.index] = _TextOffsets()
            if delta.index in self._echoes:
                prompt = self.processed.requests[delta.index].prompt_token_ids
                echoed = zip(prompt, [None, *(delta.prompt_logprobs or ())], strict=True)
                scored[:0] = [ScoredToken.whole(pieces[token], logprobs) for token, logprobs in echoed]
                # The tokenizer may have put a token or a space before the text.
                decoded = b"".join(pieces[token] for token in prompt).decode(errors="replace")
                self._offsets[delta.index] = _TextOffsets(len(self._echoes[delta.index]) - len(decoded))
        offsets = self._offsets[delta.index]
        return {
            "tokens": [token.text for token in scored],
            "token_logprobs": [token.logprobs and finite(token.logprobs.chosen) for token in scored],
            "top_logprobs": [
                token.logprobs and _by_text(token.text, token.logprobs, pieces) for token in scored
            ],
            "text_offset": [offsets.advance(token.data) for token in scored],
        }


class _TextOffsets:
    """Where each token starts, in characters. A character may span tokens."""

    def __init__(self, start: int = 0) -> None:
        self._length = start
        self._decoder = Utf8Decoder("replace")

    def advance(self, piece: bytes) -> int:
        offset = max(self._length, 0)
        self._length += len(self._decoder.decode(piece))
        return offset


def _by_text(chosen: str, logprobs: Logprobs, pieces: Sequence[bytes]) -> dict[str, float]:
    """Of tokens that decode alike, as parts of characters do, the likeliest stands for all."""
    top: dict[str, float] = {}
    for each, value in logprobs.top:
        top.setdefault(pieces[each].decode(errors="replace"), finite(value))
    top.setdefault(chosen, finite(logprobs.chosen))
    return top
