"""Every failure leaves the server in one shape: `{"error": {"message", "type", "param", "code"}}`.

Anthropic's routes add `"type": "error"` around it, and use Anthropic's names for the types.
"""

from __future__ import annotations

from typing import Any

from starlette.responses import JSONResponse, Response

from thinkgate.engine.protocol import ErrorCode, RequestError

Json = dict[str, Any]

OVERFLOW = "context_length_exceeded"

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_ENGINE_ERRORS = {
    ErrorCode.BAD_CONSTRAINT: (400, "invalid_constraint"),
    ErrorCode.INVALID_ANSWER: (422, "invalid_answer"),
    ErrorCode.SLOW_READER: (408, "slow_reader"),
    ErrorCode.UNAVAILABLE: (503, "unavailable"),
    ErrorCode.INTERNAL: (500, "internal_error"),
}
_MAX_MESSAGE_LENGTH = 2000


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str = "invalid_value"
    ):
        # Messages quote what the client sent, which can be of any size.
        self.message = (
            message if len(message) <= _MAX_MESSAGE_LENGTH else message[:_MAX_MESSAGE_LENGTH] + "..."
        )
        self.param = param
        self.status = status
        self.code = code
        super().__init__(self.message)

    @classmethod
    def from_engine(cls, error: RequestError, constraint_param: str | None) -> ApiError:
        status, code = _ENGINE_ERRORS[error.code]
        param = "tools" if error.in_tools else constraint_param
        return cls(error.message, param if status in (400, 422) else None, status, code)

    def body(self) -> Json:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = self.message.encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> Json:
        error = self.body()["error"]
        return {"type": "error", "error": error | {"type": _ANTHROPIC_TYPES.get(self.status, error["type"])}}

    def response(self, path: str = "") -> Response:
        """`path` is the request's."""
        headers = {"retry-after": "1"} if self.status in (429, 503) else {}
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        return JSONResponse(
            self.anthropic_body() if is_anthropic(path) else self.body(), self.status, headers
        )


def is_anthropic(path: str) -> bool:
    return "/v1/messages" in path


def unsupported(param: str, advice: str = "leave it out") -> ApiError:
    return ApiError(f"{param} is not supported; {advice}.", param, code="unsupported_parameter")


def too_long(limit: int, detail: str, param: str) -> ApiError:
    """Client libraries raise their own typed error on these exact words."""
    message = f"This model's maximum context length is {limit} tokens, but the prompt is too long: {detail}."
    return ApiError(message, param, code=OVERFLOW)
