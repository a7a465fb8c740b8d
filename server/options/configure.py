"""From parsed flags to settings. Reads only the model's small files, so that the engine can start at once."""

from __future__ import annotations

import argparse
import logging
import os
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, Quantization, StartupError
from thinkgate.grammar.tools import detect_call_format, find_call_format
from thinkgate.server.inputs.templates import BUILT_IN, built_in_template
from thinkgate.server.options import vllm_flags
from thinkgate.server.options.generation_config import generation_settings
from thinkgate.server.options.images import image_settings, processor_settings
from thinkgate.server.options.json_flags import (
    KV_CACHE_DTYPES,
    budget_message,
    grammar_settings,
    reasoning_format,
    speculative_config,
)
from thinkgate.server.options.target import find_target, model_name
from thinkgate.server.settings import Limits, Settings

logger = logging.getLogger(__name__)

# Whoever moves from vLLM with its variable set expects the server to be locked.
_KEY_VARIABLES = ("THINKGATE_API_KEY", "VLLM_API_KEY")


def start_logging(level: str) -> None:
    """`level` is for our own loggers. Those of libraries stay at warnings."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("thinkgate").setLevel(level.upper())


def settings_from(args: argparse.Namespace) -> Settings:
    model = model_name(args)
    if args.model not in (None, model):
        logger.warning("The model is named twice: serving %s, not %s.", model, args.model)
    find = cache(partial(find_target, args))
    # Mistakes in these flags are reported before anything is downloaded.
    vllm_flags.review(args, lambda: find()[0])
    grammar, api_keys = grammar_settings(args), _api_keys(args)
    images, processor = image_settings(args), processor_settings(args)
    checkpoint, args = find()
    speculative = speculative_config(args)
    if speculative and speculative.model in args.commits:
        speculative = replace(speculative, revision=args.commits[speculative.model])
    sampling, token_rules = generation_settings(args, checkpoint)
    max_num_seqs, max_queued_requests = queue_sizes(args)
    template = _chat_template(args, checkpoint)
    same_name = {key.name: getattr(args, key.name) for key in fields(EngineConfig) if key.name in args}
    engine: dict[str, Any] = same_name | {
        "model": checkpoint.name,
        "revision": checkpoint.commit or args.revision,
        "hf_overrides": checkpoint.hf_overrides,
        "language_model_only": args.language_model_only or not images.max_count,
        "mm_processor_kwargs": processor,
        "max_num_seqs": max_num_seqs,
        "quantization": args.quantization if args.quantization in get_args(Quantization) else None,
        "kv_cache_dtype": KV_CACHE_DTYPES.get(args.kv_cache_dtype, "auto"),
        "speculative": speculative,
        "grammar": grammar,
        "reasoning": reasoning_format(args, template),
        "stall_seconds": args.stall_timeout,
    }
    limits = Limits(**{key.name: getattr(args, key.name) for key in fields(Limits)})
    both = args.reasoning_field == "both"
    return Settings(
        engine=EngineConfig(**engine),
        folder=checkpoint.folder,
        names=_names(args.served_model_name or [model]),
        chat_template=template,
        call_format=_call_format(args, template),
        template_defaults=args.default_chat_template_kwargs or {},
        sampling=sampling,
        token_rules=token_rules,
        seed=args.seed,
        reasoning_fields=("reasoning", "reasoning_content") if both else (args.reasoning_field,),
        answer_reserve=args.answer_reserve,
        reasoning_budget_message=budget_message(args, engine["reasoning"]),
        tool_stream=args.tool_stream,
        show_schema=args.show_schema,
        second_thoughts=args.second_thoughts,
        thinking_token_budget=args.thinking_token_budget,
        thinking_early_exit=args.thinking_early_exit,
        prompt_tokens_details=args.enable_prompt_tokens_details,
        allow_control_tokens=args.allow_control_tokens,
        limits=replace(limits, max_queued_requests=max_queued_requests),
        images=images,
        api_keys=api_keys,
        allowed_origins=tuple(args.allowed_origins or ()),
        log_requests=not args.disable_log_requests,
    )


def queue_sizes(args: argparse.Namespace) -> tuple[int, int]:
    """How many sequences may run, and how many more may wait."""
    if (total := args.max_num_queued_reqs) is None:
        return args.max_num_seqs, args.max_queued_requests
    return min(args.max_num_seqs, total), max(0, total - args.max_num_seqs)


def _names(given: list[str]) -> tuple[str, ...]:
    """Some clients cannot send a name with a slash, so each name also counts without its organisation."""
    return tuple(dict.fromkeys([*given, *(PurePosixPath(name).name or name for name in given)]))


def _api_keys(args: argparse.Namespace) -> tuple[str, ...]:
    in_environment = [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)][:1]
    given = args.api_key if any(args.api_key or ()) else in_environment or args.api_key or ()
    keys = tuple(key.strip() for key in given)
    if not all(keys):
        raise StartupError("The API key is empty; give a key, or leave api-key out to serve without one.")
    return keys


def _call_format(args: argparse.Namespace, template: str | None) -> str:
    name = args.tool_call_parser
    try:
        return (find_call_format(name) if name else detect_call_format(template or "")).name
    except ValueError as error:
        if "--tool-parser-plugin" in args.vllm_flags:
            return detect_call_format(template or "").name
        raise StartupError(str(error)) from None


def _chat_template(args: argparse.Namespace, checkpoint: Checkpoint) -> str | None:
    if args.chat_template:
        return _given_template(args.chat_template)
    config, mode = checkpoint.config_fields, args.vllm_flags.get("--tokenizer-mode")
    if mode in BUILT_IN:
        return built_in_template(mode, checkpoint)
    own, family = _own_template(checkpoint), config.get("model_type")
    return built_in_template(family, checkpoint) if own is None and family in BUILT_IN else own


def _given_template(value: str) -> str:
    return value if "{{" in value or "{%" in value else _read_template(Path(value).expanduser())


def _own_template(checkpoint: Checkpoint) -> str | None:
    if path := checkpoint.file("chat_template.jinja"):
        return _read_template(path)
    for file in ("tokenizer_config.json", "chat_template.json"):
        template = checkpoint.document(file).get("chat_template")
        if isinstance(template, list):
            template = next((row.get("template") for row in template if row.get("name") == "default"), None)
        if isinstance(template, str) and template:
            return template
    return None


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise StartupError(f"Cannot read the chat template {path}: {reason}.") from None
    if not template.strip():
        raise StartupError(f"The chat template {path} is empty.")
    return template
