"""`/openapi.json`. The requests' schemas come from the models that read them, so the two cannot differ."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from thinkgate.server.api import response_schemas as out
from thinkgate.server.api.anthropic.request import MessagesRequest
from thinkgate.server.api.chat import ChatCompletionRequest
from thinkgate.server.api.completions import CompletionRequest
from thinkgate.server.api.responses.request import ResponsesRequest
from thinkgate.server.api.tokenize import DetokenizeRequest, TokenizeRequest
from thinkgate.server.errors import Json
from thinkgate.server.version import installed_version

_DESCRIPTION = (
    "OpenAI's and Anthropic's APIs for a reasoning model. In a request, null means unset and unknown keys are "
    "ignored. Streams have the events of the API that the route follows."
)


@dataclass(frozen=True)
class _Operation:
    id: str
    summary: str
    response: Any
    """None is plain text."""
    request: Any = None
    """None is a GET."""
    streams: bool = False


_OPERATIONS = {
    "/v1/chat/completions": _Operation(
        "chat", "Chat", out.ChatCompletion, ChatCompletionRequest, streams=True
    ),
    "/v1/completions": _Operation(
        "complete", "Continue a raw prompt", out.Completion, CompletionRequest, streams=True
    ),
    "/v1/responses": _Operation(
        "respond", "Responses, stateless", out.Response, ResponsesRequest, streams=True
    ),
    "/v1/responses/input_tokens": _Operation(
        "count_input", "Count a prompt", out.TokenCount, ResponsesRequest
    ),
    "/v1/messages": _Operation("message", "Messages", out.MessagesResponse, MessagesRequest, streams=True),
    "/v1/messages/count_tokens": _Operation(
        "count_messages", "Count a prompt", out.TokenCount, MessagesRequest
    ),
    "/tokenize": _Operation(
        "tokenize", "Text or a chat to ids", out.Tokens, TokenizeRequest | ChatCompletionRequest
    ),
    "/detokenize": _Operation("detokenize", "Token ids to text", out.Text, DetokenizeRequest),
    "/v1/schemas/check": _Operation("check_schema", "How a schema will be enforced", out.SchemaReport, Json),
    "/v1/models": _Operation("list_models", "The model's names", out.ModelList),
    "/v1/models/{name}": _Operation("get_model", "The model, by one of its names", out.Model),
    "/health": _Operation("health", "Whether requests are served", out.Health),
    "/health/ready": _Operation("ready", "Whether requests are served", out.Health),
    "/health/live": _Operation("live", "Whether the engine runs or will restart", out.Health),
    "/version": _Operation("version", "The server's version", out.Version),
    "/metrics": _Operation("metrics", "Prometheus metrics", None),
}


@cache
def document(needs_key: bool) -> Json:
    types = {
        out.ErrorResponse,
        *(kind for each in _OPERATIONS.values() for kind in (each.request, each.response)),
    }
    keyed, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types if kind],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in keyed.items()}
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "api_key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "thinkgate", "version": installed_version(), "description": _DESCRIPTION},
        "paths": {path: _path_item(path, operation, schemas) for path, operation in _OPERATIONS.items()},
        "components": {"schemas": definitions["$defs"], "securitySchemes": keys},
        "security": [{name: []} for name in keys if needs_key],
    }


def _path_item(path: str, operation: _Operation, schemas: dict[Any, Json]) -> Json:
    def as_json(kind: Any) -> Json:
        return {"application/json": {"schema": schemas[kind]}}

    text = {"schema": {"type": "string"}}
    content = as_json(operation.response) if operation.response else {"text/plain": text}
    if operation.streams:
        content["text/event-stream"] = text
    described: Json = {
        "operationId": operation.id,
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, **text} for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {
            "200": {"description": "Success.", "content": content},
            "default": {"description": "An error.", "content": as_json(out.ErrorResponse)},
        },
    }
    if path.startswith("/health"):
        described["security"] = []
    if operation.request is None:
        return {"get": described}
    return {"post": described | {"requestBody": {"required": True, "content": as_json(operation.request)}}}
