"""Reads generation_config.json. A key that forbids or forces tokens is honoured or refused, and never dropped."""

from __future__ import annotations

import argparse
import logging
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.server.settings import SamplingDefaults, TokenRules

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"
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
_RULES = ("suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings", "min_new_tokens")
_REFUSED = (
    "begin_suppress_tokens",
    "constraints",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "no_repeat_ngram_size",
    "watermarking_config",
)
# Other ways of choosing among the allowed tokens, with the values that switch them off.
_OTHER_SAMPLERS = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "top_h": None,
    "typical_p": 1,
}
# Finite, so that a constraint which allows nothing else still has a token.
_FORBIDDEN = -1e4


def generation_settings(args: argparse.Namespace, model: Checkpoint) -> tuple[SamplingDefaults, TokenRules]:
    given = _given(args, model)
    for key in _REFUSED:
        if given.get(key):
            raise _unsupported(key, key)
    if unused := [key for key, off in _OTHER_SAMPLERS.items() if given.get(key) not in (None, off)]:
        logger.warning("These keys of the generation config have no effect here: %s.", ", ".join(unused))
    return _sampling(given), _rules(given)


def _given(args: argparse.Namespace, model: Checkpoint) -> dict[str, Any]:
    source, overrides = args.generation_config, args.override_generation_config or {}
    for key, value in overrides.items():
        removed = value is None and key in (*_REFUSED, *_OTHER_SAMPLERS)
        if not removed and key not in (*_SAMPLING_BOUNDS, *_RULES):
            known = ", ".join((*_SAMPLING_BOUNDS, *_RULES))
            raise StartupError(f"--override-generation-config has no key {key!r}; its keys are {known}.")
    if source == "auto":
        return model.document(_FILE) | overrides
    # A model suppresses tokens that are not text, such as an image's, whatever the sampling defaults are.
    given = {"suppress_tokens": model.document(_FILE).get("suppress_tokens")}
    if source not in ("none", "vllm"):
        folder = Path(source).expanduser()
        if not (folder / _FILE).is_file():
            raise StartupError(f"--generation-config {source!r} is not a folder with a {_FILE}.")
        given |= Checkpoint(source, folder).document(_FILE)
    return given | overrides


def _sampling(given: dict[str, Any]) -> SamplingDefaults:
    defaults: dict[str, Any] = {"temperature": 0.0} if given.get("do_sample") is False else {}
    for key, (minimum, maximum) in _SAMPLING_BOUNDS.items():
        if (value := given.get(key)) is None:
            continue
        kinds = (int,) if maximum == math.inf else (int, float)
        if type(value) not in kinds or not minimum <= value <= maximum:
            raise _malformed(key, value, f"a number from {minimum} to {maximum}")
        defaults[key] = value
    return SamplingDefaults(**defaults)


def _rules(given: dict[str, Any]) -> TokenRules:
    stops, min_tokens = given.get("stop_strings") or [], given.get("min_new_tokens") or 0
    stops = [stops] if isinstance(stops, str) else stops
    if not (isinstance(stops, list) and all(isinstance(stop, str) and stop for stop in stops)):
        raise _malformed("stop_strings", stops, "a list of strings")
    if type(min_tokens) is not int or min_tokens < 0:
        raise _malformed("min_new_tokens", min_tokens, "a whole number")
    return TokenRules(_biases(given), tuple(stops), min_tokens)


def _biases(given: dict[str, Any]) -> tuple[tuple[int, float], ...]:
    biases = defaultdict[int, float](float)
    for key, shape, read in (
        ("sequence_bias", "pairs of token ids and a bias", tuple),
        ("suppress_tokens", "token ids", lambda token: ([token], _FORBIDDEN)),
        ("bad_words_ids", "lists of token ids", lambda tokens: (tokens, _FORBIDDEN)),
    ):
        try:
            for (token, *others), bias in map(read, given.get(key) or ()):
                if type(token) is not int or token < 0 or math.isnan(bias):
                    raise ValueError
                if others:
                    raise _unsupported(f"A sequence of several tokens in {key}", key)
                biases[token] += max(_FORBIDDEN, min(bias, -_FORBIDDEN))
        except (TypeError, ValueError):
            raise _malformed(key, given[key], f"a list of {shape}") from None
    return tuple(biases.items())


def _unsupported(what: str, key: str) -> StartupError:
    return StartupError(
        f"{what} in the generation config is not supported; to serve the model without it, add "
        f"--override-generation-config.{key} null."
    )


def _malformed(key: str, value: object, wanted: str) -> StartupError:
    return StartupError(f"{key} in the generation config is {value!r:.80}, not {wanted}.")
