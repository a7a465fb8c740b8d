"""Chat templates for the models that ship a Python encoder in place of one, which is never run.

The sentences in them are DeepSeek's prompt formats (MIT licence), which its models must see to the letter.
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

BUILT_IN = ("deepseek_v32", "deepseek_v4")
"""Each is the name of a file here, a `model_type`, and a value of vLLM's --tokenizer-mode."""


def built_in_template(name: str, config: Mapping[str, Any]) -> str:
    """`config` is the model's config.json."""
    # V4's releases changed what an effort writes. Their configs differ only in the keys of the DSpark drafter.
    preview = not any(key.startswith("dspark_") for key in config)
    settings = f"{{%- set preview = preview | default({preview}) -%}}\n"
    return settings + "".join(
        files(__name__).joinpath(f"{part}.jinja").read_text("utf-8") for part in ("dsml", name)
    )
