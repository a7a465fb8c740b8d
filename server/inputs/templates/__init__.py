"""Chat templates for the models that ship a Python encoder in place of one, which is never run.

The sentences in them are DeepSeek's prompt formats (MIT licence), which its models must see to the letter.
"""

from __future__ import annotations

from importlib.resources import files

from thinkgate.engine.checkpoint import Checkpoint

BUILT_IN = ("deepseek_v32", "deepseek_v4")
"""Each is the name of a file here, a `model_type`, and a value of vLLM's --tokenizer-mode."""


def built_in_template(name: str, checkpoint: Checkpoint) -> str:
    preview = name == "deepseek_v4" and _is_v4_preview(checkpoint)
    settings = f"{{%- set preview = preview | default({preview}) -%}}\n"
    return settings + "".join(
        files(__name__).joinpath(f"{part}.jinja").read_text("utf-8") for part in ("dsml", name)
    )


def _is_v4_preview(checkpoint: Checkpoint) -> bool:
    """V4's releases changed what an effort writes, and only the text of their encoders says which does what.

    A copy may lack the encoder. Every later release has a DSpark drafter, as only one of the previews does.
    """
    if encoder := checkpoint.extra_text("encoding/encoding_dsv4.py"):
        return "Reasoning Effort: Beyond maximum" not in encoder
    return not checkpoint.has_dspark
