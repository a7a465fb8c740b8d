"""POST /v1/completions: a raw prompt in, its continuation out.

The text comes back as the model wrote it, markers and all. Only a constraint or a thinking budget brings in
the gate, and then the reasoning is returned apart, so that `text` is the answer alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from thinkgate.engine.protocol import Token
from thinkgate.reasoning.formats import Phase, first_phase
from thinkgate.server.api.protocol import GenerationRequest
from thinkgate.server.api.structured_outputs import read_answer_format
from thinkgate.server.api.writer import ChoicesWriter, logprob_entries
from thinkgate.server.errors import ApiError, Json, too_long, unsupported
from thinkgate.server.inputs.processor import Prompt, check_options, check_token_ids, process_prompts
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.events import Delta
from thinkgate.server.outputs.processor import ProcessedRequest

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerationRequest):
    refused: ClassVar[Mapping[str, str]] = {
        **GenerationRequest.refused,
        "suffix": "write the model's own fill-in-the-middle tokens in the prompt",
        "prompt_embeds": "send text or token ids",
    }

    prompt: Any
    max_tokens: int | None = Field(None, ge=1)
    response_format: Json | None = None
    logprobs: int | None = Field(None, ge=0)
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True


def prepare(data: Json, model: ServedModel) -> CompletionWriter:
    body = CompletionRequest.read(data)
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", "ask for n choices and pick one")
    if body.echo and body.logprobs is not None:
        raise ApiError("echo cannot be used with logprobs: the prompt's are not computed.", "echo")
    given = _listed(body.prompt)
    answer = read_answer_format(body.response_format, "response_format", body.structured_outputs)
    options = replace(body.options(), answer=answer, logprobs=body.logprobs, logprobs_param="logprobs")
    check_options(model, options, len(given))
    gated = answer.constraint is not None or body.thinking_token_budget is not None
    texts, prompts = [], []
    for entry in given:
        text, tokens = _text_and_tokens(model, entry, body.add_special_tokens)
        phase = first_phase(model.settings.engine.reasoning, text) if gated else Phase.ANSWER
        texts.append(text)
        prompts.append(Prompt(tokens, phase, not gated, "prompt"))
    # OpenAI's default is kept for plain text, but it would cut nearly every constrained answer.
    room = model.max_model_len - max(len(prompt.token_ids) for prompt in prompts)
    short = None if gated else min(room, max(body.min_tokens, _DEFAULT_MAX_TOKENS))
    options = replace(options, max_tokens=body.max_tokens or short)
    echoes = {index: texts[index // body.n] for index in range(len(texts) * body.n) if body.echo}
    return CompletionWriter(model, body, process_prompts(model, prompts, options, answer.constraint), echoes)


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
        self._offsets: Counter[int] = Counter()

    def _text(self, delta: Delta, streamed: bool) -> Json:
        names = self._model.settings.reasoning_fields if delta.reasoning else ()
        return {
            "text": self._echoes.pop(delta.index, "") + delta.content,
            **dict.fromkeys(names, delta.reasoning),
        }

    def _logprobs_of(self, index: int, tokens: list[Token]) -> Json:
        entries, offsets = logprob_entries(tokens, self._model.vocabulary.pieces), []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in (*entry["top_logprobs"], entry)} for entry in entries
            ],
            "text_offset": offsets,
        }
