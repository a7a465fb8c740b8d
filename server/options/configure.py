"""From parsed flags to settings. Reads only the model's small files, so that the engine can start at once."""

from __future__ import annotations

import argparse
import logging
import math
import os
from dataclasses import fields
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, Quantization, StartupError
from thinkgate.grammar.tools import detect_call_format, find_call_format
from thinkgate.server.inputs.templates import BUILT_IN, built_in_template
from thinkgate.server.options import vllm_flags
from thinkgate.server.options.json_flags import (
    budget_message,
    grammar_settings,
    hf_overrides,
    reasoning_format,
    speculative_config,
)
from thinkgate.server.settings import Limits, SamplingDefaults, Settings

logger = logging.getLogger(__name__)

# Whoever moves from vLLM with its variable set expects the server to be locked.
_KEY_VARIABLES = ("THINKGATE_API_KEY", "VLLM_API_KEY")
_SAMPLING_BOUNDS = {
    "temperature": (0, 100),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "max_new_tokens": (1, math.inf),
}


def start_logging(level: str) -> None:
    """`level` is for our own loggers. Those of libraries stay at warnings."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("thinkgate").setLevel(level.upper())


def settings_from(args: argparse.Namespace) -> Settings:
    model = args.model_tag or args.model
    if not model:
        raise StartupError("Name a model, as in: thinkgate serve Qwen/Qwen3-8B.")
    if args.model not in (None, model):
        logger.warning("The model is named twice: serving %s, not %s.", model, args.model)
    overrides = hf_overrides(args)
    find = partial(
        Checkpoint.find,
        model,
        args.revision,
        weights=False,
        download_dir=args.download_dir,
        hf_overrides=overrides,
    )
    # Mistakes in flags are reported before anything is downloaded.
    vllm_flags.review(args, find)
    speculative, grammar, api_keys = speculative_config(args), grammar_settings(args), _api_keys(args)
    checkpoint = find()
    template = _chat_template(args, checkpoint)
    same_name = {key.name: getattr(args, key.name) for key in fields(EngineConfig) if key.name in args}
    engine: dict[str, Any] = same_name | {
        "model": model,
        "hf_overrides": overrides,
        "quantization": args.quantization if args.quantization in get_args(Quantization) else None,
        "speculative": speculative,
        "grammar": grammar,
        "reasoning": reasoning_format(args, template),
        "stall_seconds": args.stall_timeout,
    }
    both = args.reasoning_field == "both"
    return Settings(
        engine=EngineConfig(**engine),
        folder=checkpoint.folder,
        names=_names(args.served_model_name or [model]),
        chat_template=template,
        call_format=_call_format(args, template),
        template_defaults=args.default_chat_template_kwargs or {},
        sampling=_sampling_defaults(args, checkpoint),
        seed=args.seed,
        reasoning_fields=("reasoning", "reasoning_content") if both else (args.reasoning_field,),
        answer_reserve=args.answer_reserve,
        reasoning_budget_message=budget_message(args, engine["reasoning"]),
        tool_stream=args.tool_stream,
        show_schema=args.show_schema,
        allow_control_tokens=args.allow_control_tokens,
        limits=Limits(**{key.name: getattr(args, key.name) for key in fields(Limits)}),
        api_keys=api_keys,
        allowed_origins=tuple(args.allowed_origins or ()),
        log_requests=not args.disable_log_requests,
    )


def _names(given: list[str]) -> tuple[str, ...]:
    """Some clients cannot send a name with a slash, so each name also counts without its organisation."""
    return tuple(dict.fromkeys([*given, *(PurePosixPath(name).name or name for name in given)]))


def _api_keys(args: argparse.Namespace) -> tuple[str, ...]:
    given = args.api_key or [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)][:1]
    keys = tuple(key.strip() for key in given)
    if not all(keys):
        raise StartupError("The API key is empty; give a key, or leave it out to serve without one.")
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
        return built_in_template(mode, config)
    own, family = _own_template(checkpoint), config.get("model_type")
    return built_in_template(family, config) if own is None and family in BUILT_IN else own


def _given_template(value: str) -> str:
    return value if "{{" in value or "{%" in value else _read_template(Path(value).expanduser())


def _own_template(checkpoint: Checkpoint) -> str | None:
    if (path := checkpoint.folder / "chat_template.jinja").exists():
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


def _sampling_defaults(args: argparse.Namespace, checkpoint: Checkpoint) -> SamplingDefaults:
    source, overrides = args.generation_config, args.override_generation_config or {}
    if source not in ("auto", "none", "vllm"):
        checkpoint = Checkpoint(source, Path(source).expanduser())
        if not (checkpoint.folder / "generation_config.json").is_file():
            raise StartupError(
                f"--generation-config {source!r} is not a folder with a generation_config.json."
            )
    for key in overrides.keys() - _SAMPLING_BOUNDS.keys():
        known = ", ".join(_SAMPLING_BOUNDS)
        raise StartupError(f"--override-generation-config has no key {key!r}; its keys are {known}.")
    given = ({} if source in ("none", "vllm") else checkpoint.document("generation_config.json")) | overrides
    defaults = {}
    for key, (minimum, maximum) in _SAMPLING_BOUNDS.items():
        if (value := given.get(key)) is None:
            continue
        kinds = (int,) if maximum == math.inf else (int, float)
        if type(value) not in kinds or not minimum <= value <= maximum:
            raise StartupError(
                f"{key} in the generation config is {value!r}, not a number from {minimum} to {maximum}."
            )
        defaults[key] = value
    return SamplingDefaults(**defaults)
