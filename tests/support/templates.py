"""Chat templates as the server compiles them."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from tests.support.calls import template
from tests.support.tokenizer import build_tokenizer
from thinkgate.grammar.tools import detect_call_format
from thinkgate.reasoning.formats import detect_format, find_format
from thinkgate.server.inputs.chat_template import ChatTemplate

TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=build_tokenizer(), bos_token="<|im_start|>", eos_token="<|im_end|>"
)
PUBLISHED = sorted(
    path.stem
    for path in (Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja")
    if not path.stem.endswith("_training")
)
# As SmolLM3's does, it edits the system message, lists tools with `string`, and drops calls and thoughts.
SMOLLM3_LIKE = (
    "<|im_start|>system\n{{ messages[0].content.replace('/think', '') if messages[0].role == 'system' }}"
    "{% for tool in tools or [] %}{{ tool | string }}<tool_call>{% endfor %}<|im_end|>"
    "{% for m in messages if m.role != 'system' %}"
    "<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}{% endif %}"
)


def compiled(source, reasoning=None, control_tokens=None):
    form = find_format(reasoning) if reasoning else detect_format(source)
    return ChatTemplate(TOKENIZER, source, form, detect_call_format(source), {}, control_tokens)


@cache
def published(name, reasoning=None):
    return compiled(template(name), reasoning)


def turn(role, content, **extra):
    return {"role": role, "content": content, **extra}
