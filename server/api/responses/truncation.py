"""`truncation: "auto"`: drops the oldest turns of a conversation until a reply fits after it."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace

from thinkgate.server.api.tokenize import conversation_tokens
from thinkgate.server.errors import OVERFLOW, ApiError, Json
from thinkgate.server.inputs.request import Conversation, RequestOptions
from thinkgate.server.inputs.served_model import ServedModel


def truncated(model: ServedModel, conversation: Conversation, options: RequestOptions) -> Conversation:
    """System messages, the user's last turn and the latest call with its results always stay.

    The reply gets its token limit, up to half of the context, or an eighth of the context if it has no limit.
    """
    context, messages = model.max_model_len, conversation.messages
    room = context - min(options.max_tokens or context // 8, context // 2)

    def fits(candidate: Conversation) -> bool:
        try:
            return len(conversation_tokens(model, candidate, options)) <= room
        except ApiError as error:
            if error.code != OVERFLOW:
                raise
            return False

    last_user = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=-1)
    cuts = _cuts(messages, last_user, spacing=context // 2)
    if not cuts or fits(conversation):
        return conversation
    # The result that showed a found tool may be dropped.
    tools = tuple(replace(tool, listed=True) for tool in conversation.tools)

    def cut_at(start: int) -> Conversation:
        kept = [
            each
            for at, each in enumerate(messages)
            if at >= start or at == last_user or each["role"] == "system"
        ]
        return replace(conversation, messages=kept, tools=tools)

    return cut_at(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda start: fits(cut_at(start)))])


def _cuts(messages: list[Json], last_user: int, spacing: int) -> list[int]:
    """Where the kept turns may start: at a user's turn, or after the last of those, at an assistant's.

    Cuts are `spacing` characters apart, so that a growing conversation keeps one cut, and its cache, for a while.
    """
    starts, spaced, size = [], [], 0
    for index, message in enumerate(messages):
        if message["role"] == ("user" if index <= last_user else "assistant"):
            starts.append(index)
            if size >= spacing:
                spaced.append(index)
                size = 0
        size += 0 if message["role"] == "system" else len(str(message))
    return sorted({*spaced, *starts[1:][-1:], *([last_user] if last_user in starts[1:] else [])})
