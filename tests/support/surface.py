"""Describes a server as its users see it, in plain data that can be stored and compared."""

import argparse
import re


def flags_of(parser):
    """For each command, each flag's default and choices."""
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {
        name: {
            flag: {"default": action.default, "choices": list(action.choices or ())}
            for action in command._actions
            for flag in action.option_strings
        }
        for name, command in {"thinkgate": parser, **commands.choices}.items()
    }


def shape_of(value, path=""):
    """Every path in a JSON value, with its type. A `type` is kept with its value."""
    if isinstance(value, dict):
        path += f"<{value['type']}>" if isinstance(value.get("type"), str) else ""
        return {path} | {each for key, inner in value.items() for each in shape_of(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {path} | {each for inner in value for each in shape_of(inner, f"{path}[]")}
    return {path if value is None else f"{path}: {type(value).__name__}"}


def metrics_of(text):
    """Each series' name with its labels' names."""
    series = re.findall(r"^(thinkgate:\w+)\{(.*)\}", text, re.MULTILINE)
    return {" ".join([name, *sorted(re.findall(r'(\w+)="', labels))]) for name, labels in series}
