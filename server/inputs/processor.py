"""From a request's fields to the engine's requests. Whatever reaches the engine has been checked here."""

from __future__ import annotations

import secrets
from dataclasses import asdict, dataclass, replace
from itertools import product

from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.grammar.constraints import Constraint, JsonSchema
from thinkgate.reasoning.budget import EFFORT_BUDGETS, answer_reserve
from thinkgate.reasoning.formats import Phase
from thinkgate.server.api.protocol import ConversationRequest, GenerationRequest
from thinkgate.server.api.structured_outputs import Answer, read_tool_use, read_tools
from thinkgate.server.errors import ApiError, Json, too_long
from thinkgate.server.inputs.chat_template import Conversation
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.detokenizer import OutputOptions
from thinkgate.server.outputs.processor import ProcessedRequest

# Below this, dividing by the temperature overflows, and the sample is the likeliest token anyway.
_MIN_TEMPERATURE = 1e-5
_SEED_BITS = 63


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    phase: Phase
    continues_text: bool
    param: str


@dataclass(frozen=True)
class Wishes:
    """What each route spells in its own way."""

    max_tokens: int | None
    max_tokens_param: str
    logprobs: int | None
    constraint: Constraint | None = None
    constraint_param: str | None = None
    effort_budget: int | None = None
    thinking_off: bool = False


def check_counts(model: ServedModel, body: GenerationRequest, logprobs: int | None, prompts: int = 1) -> None:
    """The refusals that need no tokenizer."""
    model.check_name(body.model)
    limits = model.settings.limits
    if body.n > limits.max_n:
        raise ApiError(f"n is {body.n}, and the most is {limits.max_n} (--max-n).", "n")
    room = model.settings.engine.max_num_seqs + limits.max_queued_requests
    if body.n * prompts > room:
        raise ApiError(f"The request asks for {body.n * prompts} choices, and the queue holds {room}.", "n")
    if (logprobs or 0) > limits.max_logprobs:
        param = "top_logprobs" if isinstance(body, ConversationRequest) else "logprobs"
        raise ApiError(
            f"{param} is {logprobs}, and the most is {limits.max_logprobs} (--max-logprobs).", param
        )
    check_token_ids(model, list(body.logit_bias), "logit_bias")
    check_token_ids(model, body.stop_token_ids, "stop_token_ids")


def check_token_ids(model: ServedModel, ids: list[int], param: str) -> None:
    size = len(model.vocabulary)
    for token in ids:
        if not 0 <= token < size:
            raise ApiError(f"{param} has the token id {token}, but ids run from 0 to {size - 1}.", param)


def plan_conversation(
    model: ServedModel, body: ConversationRequest, conversation: Conversation, answer: Answer, wishes: Wishes
) -> ProcessedRequest:
    check_counts(model, body, wishes.logprobs)
    tools = read_tools(body.tools)
    use = read_tool_use(body, tools, answer, model.settings.call_format)
    messages = conversation.messages
    if model.settings.show_schema if body.show_schema is None else body.show_schema:
        messages = _with_schema(messages, answer)
    rendered = model.render(
        replace(conversation, messages=messages, tools=tools or None, variables=body.chat_template_kwargs)
    )
    constraint = use or answer.constraint
    if constraint and rendered.continues_text and rendered.phase is Phase.ANSWER:
        message = (
            "continue_final_message cannot continue an answer that has begun under a response format or "
            "tools, since a constraint holds from the answer's first byte; send the reasoning alone."
        )
        raise ApiError(message, "continue_final_message")
    tokens = model.encode(rendered.text, conversation.param)
    wishes = replace(
        wishes,
        constraint=constraint,
        constraint_param=answer.param or ("tools" if use else None),
        effort_budget=EFFORT_BUDGETS[conversation.effort] or None if conversation.effort else None,
        thinking_off=rendered.thinking_off,
    )
    return plan(
        model, body, [Prompt(tokens, rendered.phase, rendered.continues_text, conversation.param)], wishes
    )


def _with_schema(messages: list[Json], answer: Answer) -> list[Json]:
    """The schema goes after the leading system messages, which keeps the prefix of a long chat cached."""
    if not isinstance(answer.constraint, JsonSchema):
        return messages
    lines = [
        "Write your final answer as JSON that fits this schema.",
        answer.description,
        answer.constraint.schema,
    ]
    at = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return [*messages[:at], {"role": "system", "content": "\n".join(filter(None, lines))}, *messages[at:]]


def plan(
    model: ServedModel, body: GenerationRequest, prompts: list[Prompt], wishes: Wishes
) -> ProcessedRequest:
    request_id, sampling = secrets.token_hex(16), _sampling(model, body, wishes.logprobs)
    explicit = body.thinking_token_budget
    # A template with no switch still opens its block. A budget of nothing closes it again.
    budget = 0 if wishes.thinking_off else wishes.effort_budget if explicit is None else explicit
    reserved = wishes.constraint is not None and explicit is None
    requests = []
    for index, (prompt, choice) in enumerate(product(prompts, range(body.n))):
        limit = _token_limit(model, body, prompt, wishes)
        request = EngineCoreRequest(
            id=f"{request_id}-{index}",
            prompt_token_ids=prompt.tokens,
            max_tokens=limit,
            sampling=replace(sampling, choice=choice),
            constraint=wishes.constraint,
            first_phase=prompt.phase,
            continues_text=prompt.continues_text,
            thinking_budget=None if budget is None else min(budget, limit),
            answer_reserve=answer_reserve(limit, model.settings.answer_reserve) if reserved else 0,
            min_tokens=body.min_tokens,
            stop_token_ids=tuple(body.stop_token_ids),
            ignore_eos=body.ignore_eos,
            streamed=body.stream,
            cache_salt=body.cache_salt,
        )
        requests.append(request)
    stops = tuple(filter(None, body.stop))
    reading = OutputOptions(
        stops, body.include_stop_str_in_output, body.include_reasoning, not body.skip_special_tokens
    )
    return ProcessedRequest(request_id, requests, reading, wishes.constraint_param)


def _token_limit(model: ServedModel, body: GenerationRequest, prompt: Prompt, wishes: Wishes) -> int:
    length, context = len(prompt.tokens), model.max_model_len
    if not length:
        raise ApiError(f"{prompt.param} is empty; the model needs at least one token.", prompt.param)
    if length >= context:
        raise too_long(context, f"{length} tokens", prompt.param)
    room, name = context - length, wishes.max_tokens_param
    limit = wishes.max_tokens or min(room, model.settings.sampling.max_new_tokens or room)
    if limit > room:
        detail = (
            f"{length} tokens leave {room} for the reply, and {name} is {limit}; lower it or leave it out"
        )
        raise too_long(context, detail, name)
    if body.min_tokens > limit:
        raise ApiError(f"min_tokens is {body.min_tokens}, above the reply's limit of {limit}.", "min_tokens")
    return limit


def _sampling(model: ServedModel, body: GenerationRequest, logprobs: int | None) -> SamplingParams:
    options = asdict(model.settings.sampling)
    del options["max_new_tokens"]
    options |= {name: getattr(body, name) for name in options if getattr(body, name) is not None}
    if not 0 < options["top_k"] < len(model.vocabulary):
        options["top_k"] = 0
    if options["temperature"] < _MIN_TEMPERATURE or options["top_p"] == 0:
        options |= {"temperature": 0.0, "top_p": 1.0}
    seed = model.seeds.getrandbits(_SEED_BITS) if body.seed is None else body.seed % (1 << _SEED_BITS)
    return SamplingParams(seed=seed, logit_bias=tuple(body.logit_bias.items()), logprobs=logprobs, **options)
