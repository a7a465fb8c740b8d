"""Rewrites a command line, a `--config` file or a mapping as the words that the parser knows.

vLLM's users write underscores and dotted JSON keys. A setting on the command line replaces the file's value for
it, so an API key that was rotated there does not stay valid.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkgate.engine.config import StartupError

_SHORT_JSON_FLAGS = {
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
}
_SAME_SETTING = {
    "--draft": "--speculative-config.model",
    "--spec-model": "--speculative-config.model",
    "--speculative-model": "--speculative-config.model",
    "--spec-method": "--speculative-config.method",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--structured-outputs-config.reasoning_parser": "--reasoning-parser",
    "--reasoning-config.reasoning_parser": "--reasoning-parser",
    "--max-num-queued-reqs": "--max-queued-requests",
}
_MERGED = "a nested object, which the parser merges key by key"
# YAML would read the key 0123 as the number 83, and the revision 1.10 as 1.1.
_TEXT_FLAGS = ("api-key", "revision", "served-model-name")


def normalize_flags(words: Sequence[str]) -> list[str]:
    """The same command in the one form that the parser knows."""
    normalized: list[str] = []
    from_files: list[str] = []
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        flag, dot, key = name.partition(".")
        if not (word.startswith("--") or flag in _SHORT_JSON_FLAGS):
            normalized.append(word)
            continue
        flag = _SHORT_JSON_FLAGS.get(flag, flag).replace("_", "-")
        if (dot or flag == "--config") and not equals:
            value = next(rest, "")
            if not value or value.startswith("--"):
                raise StartupError(f"{name} needs a value.")
        if dot:
            nested = json_or_text(value)
            for step in reversed(key.replace("-", "_").split(".")):
                nested = {step: nested}
            normalized.append(f"{flag}={json.dumps(nested)}")
        elif flag == "--config":
            from_files = _overridden(from_files, normalize_flags(_file_flags(value)))
        else:
            normalized.append(flag + equals + value)
    return _overridden(from_files, normalized)


def flags_from_mapping(content: Mapping[str, Any]) -> list[str]:
    """One word for each value, and for each key of a JSON flag. None leaves a flag out."""
    words = []
    for name, value in content.items():
        if isinstance(value, bool) and "." not in str(name):
            words.append(f"--{name}" if value else f"--no-{name}".replace("--no-no-", "--"))
        elif isinstance(value, Mapping):
            words += [f"--{name}={json.dumps({key: item}, default=str)}" for key, item in value.items()]
        elif value is not None:
            words += [f"--{name}={item}" for item in (value if isinstance(value, list | tuple) else [value])]
    return words


def json_or_text(value: str) -> Any:
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value


def _file_flags(path: str) -> list[str]:
    import yaml

    try:
        source = Path(path).expanduser().read_bytes()
        content, as_text = yaml.safe_load(source), yaml.load(source, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot read --config {path}: {' '.join(str(error).split())}.") from None
    if not isinstance(content, dict) or "config" in content:
        raise StartupError(f"--config {path} must be a YAML mapping from other flags' names to values.")
    for name, value in content.items():
        flag = str(name).replace("_", "-")
        if flag == "api-key" and value in (None, []):
            # Most likely a template's variable was not set, and the server is meant to be locked.
            content[name] = ""
        elif flag in _TEXT_FLAGS and value is not None:
            content[name] = as_text.get(name, value)
    return flags_from_mapping(content)


def _overridden(earlier: list[str], later: list[str]) -> list[str]:
    """Both, without the words of `earlier` whose setting `later` gives too. Each of `earlier` holds its value."""
    given: set[str] = set()
    for word, following in zip(later, [*later[1:], ""], strict=False):
        given |= _settings(word if "=" in word else f"{word}={following}")
    given.discard(_MERGED)
    return [word for word in earlier if not _settings(word) <= given] + later


def _settings(word: str) -> set[str]:
    """The settings that `--flag=value` gives."""
    flag, _, text = word.partition("=")
    value, names = json_or_text(text), [flag]
    if isinstance(value, dict):
        names = [_MERGED if isinstance(item, dict) else f"{flag}.{key}" for key, item in value.items()]
    return {_SAME_SETTING.get(name, name) for name in names}
