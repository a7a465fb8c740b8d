"""The flags that take a JSON object. A key is honoured, reported as having no effect, or refused."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, get_args

from thinkgate.engine.config import LOOKUP_ONLY, Quantization, SpeculativeConfig, StartupError
from thinkgate.engine.spec_decode.methods import AUTO, BLOCK_METHODS, METHODS, OWN_LENGTH
from thinkgate.grammar.constraints import GrammarSettings
from thinkgate.reasoning.formats import ReasoningFormat, detect_format, find_format

_SPECULATIVE_KEYS = {
    "method": str,
    "model": str,
    "revision": str,
    "num_speculative_tokens": int,
    "tree_nodes": int,
    "adaptive": bool,
    "mask_drafts": bool,
    "forced_tokens": bool,
    "prompt_lookup": bool,
    "use_confidence": bool,
    "prompt_lookup_min": int,
    "prompt_lookup_max": int,
    "quantization": str,
    "kv_cache_dtype": str,
}
KV_CACHE_DTYPES = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}
"""By vLLM's names. Its other types are ignored."""
# vLLM's keys for how drafts are made and verified. Drafts never change a reply here, so nothing is lost.
SPECULATIVE_TUNING = (
    "attention_backend",
    "code_revision",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_decode_context_parallel_size",
    "draft_enable_eplb",
    "draft_lm_head_quantization",
    "draft_load_config",
    "draft_sample_method",
    "draft_temperature_scale",
    "draft_tensor_parallel_size",
    "dspark_draft_topk",
    "enable_adaptive_verification",
    "enforce_eager",
    "fly_entropy_threshold",
    "fly_entropy_top_k",
    "fly_window_size",
    "index_share_for_mtp_iteration",
    "max_model_len",
    "moe_backend",
    "num_speculative_tokens_per_batch_size",
    "parallel_drafting",
    "prefill_context_kv_only",
    "prefill_skip_draft_verification",
    "rejection_sample_method",
    "synthetic_acceptance_length",
    "synthetic_acceptance_rates",
    "use_local_argmax_reduction",
)
_REASONING_KEYS = {"reasoning_parser": str, "reasoning_start_str": str, "reasoning_end_str": str}
_STRUCTURED_KEYS = {"backend": str, "reasoning_parser": str, "disable_any_whitespace": bool}
_STRUCTURED_REFUSED = ("disable_additional_properties", "enable_in_reasoning", "reasoning_parser_plugin")
_KINDS = {str: "a string", int: "a whole number of at least 1", bool: "true or false"}
_MAXIMUMS = {"num_speculative_tokens": 32, "tree_nodes": 63}


def speculative_config(args: argparse.Namespace) -> SpeculativeConfig | None:
    flag = "--speculative-config"
    keys = _checked(flag, args.speculative_config, _SPECULATIVE_KEYS, SPECULATIVE_TUNING)
    short = {"method": args.spec_method, "model": args.draft, "num_speculative_tokens": args.spec_tokens}
    for key, value in short.items():
        if value is not None and keys.setdefault(key, value) != value:
            raise StartupError(f"The drafter's {key} is given twice, as {keys[key]!r} and {value!r}.")
    if not keys:
        return LOOKUP_ONLY
    if "none" in (keys.get("method"), keys.get("model")):
        if len(keys) > 1:
            raise StartupError(f"The drafter none takes no settings, but {flag} has {', '.join(keys)}.")
        return None
    named = METHODS.get(keys.get("model", "").strip("[]"))
    if named and named.model != "required":
        keys.setdefault("method", keys.pop("model").strip("[]"))
    keys["method"] = _method(keys.get("method"), keys.get("model"))
    if keys["method"] in (AUTO, *BLOCK_METHODS):
        keys.setdefault("num_speculative_tokens", OWN_LENGTH)
    # One bound of the lookup, given alone, moves the other out of its way.
    shortest = keys.setdefault(
        "prompt_lookup_min", min(SpeculativeConfig.prompt_lookup_min, keys.get("prompt_lookup_max", 99))
    )
    longest = keys.setdefault("prompt_lookup_max", max(SpeculativeConfig.prompt_lookup_max, shortest))
    if shortest > longest:
        raise StartupError(
            f"In {flag}, prompt_lookup_min ({shortest}) is above prompt_lookup_max ({longest})."
        )
    for key, maximum in _MAXIMUMS.items():
        if keys.get(key, 1) > maximum:
            raise StartupError(f"{key} is {keys[key]}, and the maximum is {maximum}.")
    if keys.get("quantization", "int8") not in get_args(Quantization):
        raise StartupError(
            f"The draft quantization {keys['quantization']!r} is not supported; use int8 or int4."
        )
    keys["kv_cache_dtype"] = KV_CACHE_DTYPES.get(keys.get("kv_cache_dtype", ""))
    return SpeculativeConfig(**keys)


def _method(name: str | None, model: str | None) -> str:
    if name is None and model is None:
        raise StartupError('Speculation needs a draft model (--draft MODEL) or a method, such as "ngram".')
    if name is None:
        return AUTO
    method = "mtp" if name.endswith("_mtp") else "ngram" if name == "ngram_gpu" else name
    if method not in METHODS:
        raise StartupError(f"The speculative method {name!r} is not supported; use {', '.join(METHODS)}.")
    if METHODS[method].model == "required" and not model:
        raise StartupError(f'The speculative method {name!r} needs a "model" to draft with.')
    if METHODS[method].model == "none" and model:
        raise StartupError(f"The speculative method {name!r} uses no model, but {model!r} was given.")
    return method


def hf_overrides(args: argparse.Namespace) -> dict[str, Any] | None:
    overrides = dict(args.hf_overrides or {})
    for key, value in (("rope_scaling", args.rope_scaling), ("rope_theta", args.rope_theta)):
        if value is not None and overrides.setdefault(key, value) != value:
            raise StartupError(f"{key} is given twice, as {overrides[key]!r} and {value!r}.")
    return overrides or None


def grammar_settings(args: argparse.Namespace) -> GrammarSettings:
    keys = _structured(args)
    backend = keys.get("backend", "auto").replace("llguidance", "guidance")
    if backend not in ("auto", "xgrammar", "guidance"):
        raise StartupError(
            f"The grammar backend {backend!r} is not supported; use auto, xgrammar or guidance."
        )
    any_whitespace = not keys.get("disable_any_whitespace")
    return GrammarSettings(backend, any_whitespace, args.grammar_compile_timeout, args.grammar_cache_bytes)


def reasoning_format(args: argparse.Namespace, template: str | None) -> ReasoningFormat | None:
    keys = _checked("--reasoning-config", args.reasoning_config, _REASONING_KEYS)
    # To vLLM an empty string is a key left out.
    markers = {key: value for key, value in keys.items() if value}
    given = (
        args.reasoning_parser,
        _structured(args).get("reasoning_parser"),
        markers.pop("reasoning_parser", ""),
    )
    name, *others = list(dict.fromkeys(filter(None, given))) or [None]
    if others:
        raise StartupError(f"The reasoning parser is given twice, as {name!r} and {others[0]!r}.")
    try:
        form = None if name == "none" else find_format(name) if name else detect_format(template or "")
    except ValueError as error:
        # The name is one that a vLLM plug-in defines, and the template says the same as the plug-in.
        if "--reasoning-parser-plugin" not in args.vllm_flags or not (form := detect_format(template or "")):
            raise StartupError(str(error)) from None
    if not markers:
        return form
    start = markers.get("reasoning_start_str", form.start if form else "")
    end = markers.get("reasoning_end_str", form.end if form else "")
    if not (start.strip() and end.strip()):
        raise StartupError("--reasoning-config needs both reasoning_start_str and reasoning_end_str.")
    if form is None or start != form.start:
        # A template that never mentions the opener cannot be what makes the model write it.
        opened = start.strip() not in (template or "") or bool(form and form.opened_by_server)
        return ReasoningFormat("custom", start, end, opened_by_server=opened)
    return form if end.endswith(form.end) else replace(form, end=end)


def budget_message(args: argparse.Namespace, form: ReasoningFormat | None) -> str | None:
    """vLLM's users put the message before the end marker in `reasoning_end_str`."""
    end = (args.reasoning_config or {}).get("reasoning_end_str") or ""
    phrase = end.removesuffix(form.end) if form else ""
    given: str | None = args.reasoning_budget_message
    if phrase and given not in (None, phrase):
        raise StartupError(f"The reasoning budget message is given twice, as {given!r} and {phrase!r}.")
    return phrase or given


def _structured(args: argparse.Namespace) -> dict[str, Any]:
    given = dict(args.structured_outputs_config or {})
    for key in _STRUCTURED_REFUSED:
        if given.pop(key, None):
            raise StartupError(f"{key} in --structured-outputs-config is not supported; leave it out.")
    return _checked("--structured-outputs-config", given, _STRUCTURED_KEYS)


def _checked(
    flag: str, given: Mapping[str, Any] | None, kinds: Mapping[str, type], unused: Collection[str] = ()
) -> dict[str, Any]:
    keys = {}
    for key, value in (given or {}).items():
        if key in unused:
            continue
        if key not in kinds:
            raise StartupError(f"{flag} has no key {key!r}; its keys are {', '.join(kinds)}.")
        if value is not None:
            value = int(value) if kinds[key] is int and str(value).isdecimal() else value
            below_one = isinstance(value, int) and kinds[key] is int and value < 1
            if type(value) is not kinds[key] or below_one:
                raise StartupError(f"{key} in {flag} must be {_KINDS[kinds[key]]}, not {value!r}.")
            keys[key] = value
    return keys
