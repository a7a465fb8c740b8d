"""POST /tokenize and /detokenize, with vLLM's fields."""

from __future__ import annotations

from pydantic import AliasChoices, Field

from thinkgate.server.api.chat import ChatCompletionRequest, read_chat
from thinkgate.server.api.protocol import RequestModel
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.inputs.processor import check_token_ids, render_conversation
from thinkgate.server.inputs.request import Conversation, RequestOptions
from thinkgate.server.inputs.served_model import ServedModel

# People count tokens to learn whether a text fits, so one that is longer than the context is served too.
MAX_COUNTED_TOKENS = 1 << 18


class _Options(RequestModel):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeRequest(_Options):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = True


class DetokenizeRequest(RequestModel):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)


def tokenize(data: Json, model: ServedModel) -> Json:
    options = _Options.read(data)
    model.check_name(options.model)
    if data.get("messages") is not None:
        tokens = conversation_tokens(model, *read_chat(ChatCompletionRequest.read_for(model, data), model))
    else:
        body = TokenizeRequest.read(data)
        tokens = model.encode(body.prompt, "prompt", body.add_special_tokens, MAX_COUNTED_TOKENS)
    strings = list(map(model.vocabulary.tokenizer.id_to_token, tokens)) if options.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": model.max_model_len,
        "tokens": tokens,
        "token_strs": strings,
    }


def conversation_tokens(model: ServedModel, conversation: Conversation, options: RequestOptions) -> list[int]:
    """The prompt that the same request would give the engine."""
    model.check_name(options.model)
    return model.encode_rendered(
        render_conversation(model, conversation, options), conversation.param, MAX_COUNTED_TOKENS
    )


def detokenize(data: Json, model: ServedModel) -> Json:
    body, limit = DetokenizeRequest.read(data), max(MAX_COUNTED_TOKENS, 2 * model.max_model_len)
    model.check_name(body.model)
    if len(body.tokens) > limit:
        raise ApiError(f"tokens has {len(body.tokens)} ids, and the most is {limit}.", "tokens")
    check_token_ids(model, body.tokens, "tokens")
    # Only the batch calls release the GIL.
    return {"prompt": model.vocabulary.tokenizer.decode_batch([body.tokens], skip_special_tokens=False)[0]}
