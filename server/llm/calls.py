"""From a call's arguments to the chat route's request bodies, and from its responses to typed replies."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from thinkgate.server.api.chat import ChatCompletionRequest
from thinkgate.server.api.structured_outputs import read_answer_format
from thinkgate.server.errors import ApiError, Json
from thinkgate.server.llm.reply import Error, Reply, read_reply

Conversation = str | Sequence[Mapping[str, Any]]
"""A user's text, or chat messages."""

_NOT_OPTIONS = {"best_of", "messages", "model", "n", "stream", "stream_options", "tool_stream"}
_OPTIONS = ChatCompletionRequest.model_fields.keys() - _NOT_OPTIONS


class _ClosedObjects(GenerateJsonSchema):
    """Pydantic drops the keys that a class does not declare, so the model may not spend tokens on them."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        generated = super().generate_inner(schema)
        if schema.get("type") in ("model", "dataclass", "typed-dict"):
            definition = self.resolve_ref_schema(generated)
            if "properties" in definition:
                definition.setdefault("additionalProperties", False)
        return generated


class Call:
    """What the conversations of one call share. A mistake in that is raised here, before any of them runs."""

    def __init__(self, schema: Any, system: str | None, options: Mapping[str, Any]) -> None:
        for name in options.keys() - _OPTIONS:
            close = difflib.get_close_matches(name, _OPTIONS, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "see the fields of /v1/chat/completions."
            raise TypeError(f"{name!r} is not an option of a request; {hint}")
        self._system = [{"role": "system", "content": system}] if system else []
        self._fields = {**options, "tool_stream": False}
        self._parse: Callable[[str], Any] | None = None
        if schema is not None:
            if options.get("response_format"):
                raise TypeError("The schema is the response format; leave response_format out.")
            if isinstance(schema, Mapping):
                schema, self._parse = dict(schema), json.loads
            else:
                adapter = TypeAdapter(schema)
                schema, self._parse = (
                    adapter.json_schema(schema_generator=_ClosedObjects),
                    adapter.validate_json,
                )
            self._fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        try:
            read_answer_format(ChatCompletionRequest.read(self.body("")))
        except ApiError as error:
            raise Error(error.message, error.code) from None

    def body(self, conversation: Any) -> Json:
        if isinstance(conversation, str):
            conversation = [{"role": "user", "content": conversation}]
        if isinstance(conversation, bytes | Mapping) or not is_conversation(conversation):
            message = f"A conversation is a string or a list of messages, got {conversation!r:.100}."
            if isinstance(conversation, os.PathLike):
                message += " Pass a text file's read_text(), or put an image in a message's content."
            raise Error(message, "invalid_value")
        messages = [dict(message) if isinstance(message, Mapping) else message for message in conversation]
        return self._fields | {"messages": self._system + messages}

    def reply(self, completion: Json) -> Reply[Any]:
        reply = read_reply(completion)
        if self._parse is None or reply.finish_reason == "tool_calls":
            return reply
        if reply.finish_reason == "length":
            message = "The answer was cut before its end; raise max_tokens, or set thinking_token_budget."
            return replace(reply, error=Error(message, "length"))
        try:
            return replace(reply, parsed=self._parse(reply.content))
        except Exception as cause:
            # A class's own validators may raise anything, and one answer must not lose a batch.
            error = Error(f"The answer fits the JSON schema, but not the class: {cause}", "invalid_answer")
            error.__cause__ = cause
            return replace(reply, error=error)


def is_conversation(given: Any) -> bool:
    """Whether `given` stands for one conversation. A lone message or bytes do too, and are then refused."""
    if isinstance(given, str | bytes | Mapping):
        return True
    return isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], Mapping)
