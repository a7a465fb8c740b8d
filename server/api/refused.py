"""Other servers' options that would restrict a reply or change its model. Ignoring one would give a wrong reply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thinkgate.server.errors import Json, unsupported

_NAMES_BY_ADVICE = {
    "sample with n instead": ("use_beam_search",),
    "use logit_bias": (
        "bad",
        "bad_token_ids",
        "bad_words",
        "bad_words_ids",
        "banned_strings",
        "banned_tokens",
        "begin_suppress_tokens",
        "suppress_tokens",
    ),
    "use logit_bias or structured_outputs": ("custom_logit_processor", "logits_processors"),
    "use structured_outputs": ("allowed_token_ids", "guided_decoding", "structured_output"),
    "use stop": ("stop_regex",),
    "use repetition_penalty": ("no_repeat_ngram_size",),
    "use top_logprobs": ("logprob_token_ids",),
    "shorten the prompt yourself": ("truncate_prompt_tokens",),
    "requests are served in order of arrival": ("priority",),
    "merge the adapter into the model and serve that": ("adapter_id", "lora", "lora_path", "lora_request"),
    "send structured_outputs.json": ("guided_json", "response_json_schema", "response_schema"),
    "send structured_outputs.json_object": ("guided_json_object",),
    "send structured_outputs.regex": ("guided_regex", "regex_pattern"),
    "send structured_outputs.choice": ("guided_choice",),
    "send structured_outputs.grammar": ("grammar_string", "guided_grammar"),
    "send structured_outputs.structural_tag": ("grammar_lazy", "guided_structural_tag", "structural_tag"),
    "send structured_outputs.disable_any_whitespace": ("guided_whitespace_pattern",),
}
REFUSED = {name: advice for advice, names in _NAMES_BY_ADVICE.items() for name in names}

# Other servers and clients put options inside these objects, where this server reads none.
_CONTAINERS = ("extra_body", "generation_config", "nvext", "options", "parameters", "sampling_params")
_CONSTRAINTS = ("ebnf", "format", "grammar", "json_schema", "regex", "response_format", "structured_outputs")


def is_set(value: Any) -> bool:
    return value not in (None, False, "", [], {})


def check_refused(data: Json, refused: Mapping[str, str]) -> None:
    for name, advice in refused.items():
        if is_set(data.get(name)):
            raise unsupported(name, advice)
    if data.get("prompt_logprobs") is not None:
        raise unsupported("prompt_logprobs", "send echo and logprobs to /v1/completions")
    for container in _CONTAINERS:
        nested = data.get(container)
        for name in (*_CONSTRAINTS, *REFUSED) if isinstance(nested, dict) else ():
            if is_set(data[container].get(name)):
                advice = REFUSED.get(name, f"send {name} at the top level of the request")
                error = unsupported(f"{container}.{name}", advice)
                error.param = container
                raise error
