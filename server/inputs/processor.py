"""From a protocol-neutral request to the engine's requests. Whatever reaches the engine was checked here."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from thinkgate.engine.protocol import EngineCoreRequest, PromptImage, SamplingParams
from thinkgate.grammar.constraints import Constraint, ToolUse
from thinkgate.reasoning.budget import DEFAULT_BUDGET_MESSAGE, EFFORT_BUDGETS, answer_reserve, needs_reserve
from thinkgate.reasoning.formats import Phase
from thinkgate.server.errors import ApiError, too_long
from thinkgate.server.inputs.chat_template import RenderedPrompt, asks_to_think
from thinkgate.server.inputs.request import Conversation, RequestOptions
from thinkgate.server.inputs.schema_prompt import showings
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.outputs.processor import ProcessedRequest

T = TypeVar("T")

# Below this, dividing by the temperature overflows, and the sample is the likeliest token anyway.
_MIN_TEMPERATURE = 1e-5
_SEED_BITS = 63


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    phase: Phase
    continues_text: bool
    param: str
    is_conversation: bool = False
    effort: str | None = None
    thinking_off: bool = False
    thinking_on: bool = False
    """The request's own switch or effort asked for thinking."""
    images: tuple[PromptImage, ...] = ()


def check_options(model: ServedModel, options: RequestOptions, num_prompts: int = 1) -> None:
    """The checks that need no tokenizer, which therefore come first."""
    model.check_name(options.model)
    limits, choices = model.settings.limits, options.n * num_prompts
    if options.n > limits.max_n:
        raise ApiError(f"n is {options.n}, and the most is {limits.max_n} (--max-n).", "n")
    capacity = model.settings.engine.max_num_seqs + limits.max_queued_requests
    if choices > capacity:
        raise ApiError(f"The request asks for {choices} choices, and the queue holds {capacity}.", "n")
    if (options.logprobs or 0) > limits.max_logprobs:
        param = options.logprobs_param
        message = f"{param} is {options.logprobs}, and the most is {limits.max_logprobs} (--max-logprobs)."
        raise ApiError(message, param)
    check_token_ids(model, (token for token, _ in options.logit_bias), "logit_bias")
    check_token_ids(model, options.stop_token_ids, "stop_token_ids")
    form = model.settings.engine.reasoning
    if form and form.end in (options.budget_message or ""):
        message = f"reasoning_budget_message holds {form.end!r}; leave that out, since the server writes it."
        raise ApiError(message, "reasoning_budget_message")


def check_token_ids(model: ServedModel, ids: Iterable[int], param: str) -> None:
    size = len(model.vocabulary)
    for token in ids:
        if not 0 <= token < size:
            raise ApiError(f"{param} has the token id {token}, but ids run from 0 to {size - 1}.", param)


def process_conversation(
    model: ServedModel, conversation: Conversation, options: RequestOptions
) -> ProcessedRequest:
    check_options(model, options)
    use = _tool_use(model, conversation, options)
    rendered, token_ids = _fitting_prompt(model, conversation, options)
    must_call = use is not None and use.choice == "required"
    if (
        (options.answer.constraint or must_call)
        and rendered.continues_text
        and rendered.phase is Phase.ANSWER
    ):
        message = (
            "An answer that has begun cannot be continued under a response format or a required tool call, "
            "since these hold from the answer's first byte; send the reasoning alone."
        )
        raise ApiError(message, "continue_final_message")
    prompt = Prompt(
        token_ids or model.encode_rendered(rendered, conversation.param),
        rendered.phase,
        rendered.continues_text,
        conversation.param,
        is_conversation=True,
        effort=conversation.effort,
        thinking_off=rendered.thinking_off,
        thinking_on=asks_to_think(conversation),
    )
    if rendered.images and model.images:
        prompt = replace(prompt, images=model.images.locate(prompt.token_ids, rendered.images))
    return process_prompts(model, [prompt], options, use or options.answer.constraint)


def render_conversation(
    model: ServedModel, conversation: Conversation, options: RequestOptions
) -> RenderedPrompt:
    return _fitting_prompt(model, conversation, options)[0]


def _fitting_prompt(
    model: ServedModel, conversation: Conversation, options: RequestOptions
) -> tuple[RenderedPrompt, list[int] | None]:
    """The prompt with as much of the answer's format as leaves room for the reply, and its ids if they are known."""
    if _or_default(options.show_schema, model.settings.show_schema):
        for text, shown in showings(conversation, options.answer):
            # Whatever is wrong without the schema too is reported below.
            with suppress(ApiError):
                rendered = model.render(shown)
                token_ids = model.encode_rendered(rendered, conversation.param)
                if _leaves_room(model, model.max_model_len - len(token_ids), text, options):
                    return rendered, token_ids
    return model.render(conversation), None


def _leaves_room(model: ServedModel, room: int, shown: str, options: RequestOptions) -> bool:
    """A limit that the client set must still fit. Without one, the reply keeps half of the room that it had."""
    if room < max(options.min_tokens, 1):
        return False
    if options.max_tokens and (room >= options.max_tokens or not options.clamp_max_tokens):
        return room >= options.max_tokens
    return room >= len(shown.encode()) or room >= len(model.encode(shown, "", add_special_tokens=False))


def _tool_use(model: ServedModel, conversation: Conversation, options: RequestOptions) -> ToolUse | None:
    choice, tools = options.tool_choice, {each.tool.name: each.tool for each in conversation.tools}
    if not tools:
        if choice.mode == "required" or choice.names:
            raise ApiError("tool_choice asks for a call, but the request has no tools.", "tool_choice")
        return None
    for name in choice.names:
        if name not in tools:
            message = f"tool_choice names {name!r}, which is not one of the tools ({', '.join(tools)})."
            raise ApiError(message, "tool_choice")
    allowed = tuple(tools[name] for name in dict.fromkeys(choice.names or tools))
    if options.max_tool_calls == 0 and choice.mode == "required":
        raise ApiError("tool_choice asks for a call, but max_tool_calls is 0.", "max_tool_calls")
    mode = "none" if options.max_tool_calls == 0 else choice.mode
    return ToolUse(model.call_format, allowed, mode, choice.parallel, options.answer.constraint)


def process_prompts(
    model: ServedModel, prompts: list[Prompt], options: RequestOptions, constraint: Constraint | None
) -> ProcessedRequest:
    """Choices share their prompt, constraint and bias as objects, so that these are serialized once."""
    request_id, sampling = secrets.token_hex(16), _sampling_params(model, options)
    requests: list[EngineCoreRequest] = []
    for prompt in prompts:
        first = _engine_request(model, prompt, options, constraint)
        for choice in range(options.n):
            choice_id = f"{request_id}-{len(requests)}"
            requests.append(replace(first, id=choice_id, sampling=replace(sampling, choice=choice)))
    constraint_param = options.answer.param or ("tools" if constraint else None)
    output = replace(options.output, stops=options.output.stops or model.settings.token_rules.stops)
    return ProcessedRequest(request_id, requests, output, constraint_param)


def _engine_request(
    model: ServedModel, prompt: Prompt, options: RequestOptions, constraint: Constraint | None
) -> EngineCoreRequest:
    settings, limit = model.settings, _token_limit(model, prompt, options)
    explicit = limit if options.thinking_budget == -1 else options.thinking_budget
    # A template with no switch still opens its block. A budget of nothing closes it again.
    budget = 0 if prompt.thinking_off else _or_default(explicit, _default_budget(model, prompt))
    asked = prompt.thinking_on or (prompt.is_conversation and options.thinking_budget not in (None, -1))
    may_think = budget != 0 and settings.engine.reasoning is not None
    reserved = constraint is not None and needs_reserve(limit, explicit, settings.answer_reserve)
    default_message = _or_default(settings.reasoning_budget_message, DEFAULT_BUDGET_MESSAGE)
    return EngineCoreRequest(
        id="",
        prompt_token_ids=prompt.token_ids,
        max_tokens=limit,
        constraint=constraint,
        first_phase=prompt.phase,
        continues_text=prompt.continues_text,
        thinking_budget=budget if budget is not None and budget < limit else None,
        answer_reserve=answer_reserve(limit, settings.answer_reserve) if reserved else 0,
        budget_message=_or_default(options.budget_message, default_message),
        marker_padding=model.markup.marker_padding,
        conversation=prompt.is_conversation,
        turn_start_token_ids=model.markup.turn_start_token_ids if prompt.is_conversation else (),
        min_tokens=options.min_tokens or min(settings.token_rules.min_tokens, limit),
        stop_token_ids=options.stop_token_ids,
        ignore_eos=options.ignore_eos,
        streamed=options.stream,
        cache_salt=options.cache_salt,
        images=prompt.images,
        must_think=asked and may_think and not prompt.continues_text,
        second_thoughts=may_think and _or_default(options.second_thoughts, settings.second_thoughts),
        early_exit=_exits_early(model, options, constraint) and may_think,
        max_tool_calls=options.max_tool_calls,
        streams_calls=options.output.stream_calls,
    )


def _default_budget(model: ServedModel, prompt: Prompt) -> int | None:
    """An effort of "none" that a switch has overridden counts as no effort."""
    if prompt.effort in (None, "none"):
        return model.settings.thinking_token_budget
    return EFFORT_BUDGETS[prompt.effort]


def _exits_early(model: ServedModel, options: RequestOptions, constraint: Constraint | None) -> bool:
    if options.early_exit and constraint is None:
        message = "thinking_early_exit compares trial answers, so it needs a response format or tools."
        raise ApiError(message, "thinking_early_exit")
    has_trial_answer = options.answer.constraint is not None or (
        isinstance(constraint, ToolUse) and constraint.choice != "none"
    )
    return has_trial_answer and _or_default(options.early_exit, model.settings.thinking_early_exit)


def _token_limit(model: ServedModel, prompt: Prompt, options: RequestOptions) -> int:
    length, context = len(prompt.token_ids), model.max_model_len
    if not length:
        raise ApiError(f"{prompt.param} is empty; the model needs at least one token.", prompt.param)
    if length >= context:
        raise too_long(context, f"{length} tokens", prompt.param)
    room, name = context - length, options.max_tokens_param
    limit = options.max_tokens or min(room, model.settings.sampling.max_new_tokens or room)
    if limit > room and not options.clamp_max_tokens:
        detail = (
            f"{length} tokens leave {room} for the reply, and {name} is {limit}; lower it or leave it out"
        )
        raise too_long(context, detail, name)
    limit = min(limit, room)
    if options.min_tokens > limit:
        message = f"min_tokens is {options.min_tokens}, above the reply's limit of {limit}."
        raise ApiError(message, "min_tokens")
    return limit


def _sampling_params(model: ServedModel, options: RequestOptions) -> SamplingParams:
    values = asdict(model.settings.sampling) | dict(options.sampling)
    del values["max_new_tokens"]
    if not 0 < values["top_k"] < len(model.vocabulary):
        values["top_k"] = 0
    if values["temperature"] < _MIN_TEMPERATURE or values["top_p"] == 0:
        values |= {"temperature": 0.0, "top_p": 1.0}
    seed = model.seeds.getrandbits(_SEED_BITS) if options.seed is None else options.seed % (1 << _SEED_BITS)
    return SamplingParams(
        seed=seed,
        logit_bias=_logit_bias(model, options),
        logprobs=options.logprobs,
        prompt_logprobs=options.prompt_logprobs,
        **values,
    )


def _logit_bias(model: ServedModel, options: RequestOptions) -> tuple[tuple[int, float], ...]:
    """The request's own biases, added to the generation config's."""
    size = len(model.vocabulary)
    biases = {token: bias for token, bias in model.settings.token_rules.logit_bias if token < size}
    if not biases:
        return options.logit_bias
    return tuple(
        (biases | {token: biases.get(token, 0) + bias for token, bias in options.logit_bias}).items()
    )


def _or_default(value: T | None, default: T) -> T:
    return default if value is None else value
