"""Tiny checkpoints that see, pictures to show them, and what transformers makes of both."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from tests.support.checkpoints import save_tokenizer
from tests.support.families import HIDDEN_SIZE, edit_tensors, tiny_config, unsettle
from tests.support.hybrids import save_hybrid, slow_decay
from tests.support.serving import TEMPLATE, write_model
from tests.support.tokenizer import build_tokenizer
from thinkgate.engine.images.layouts import PatchLayout

QWEN, SMOL = "qwen3_5", "idefics3"
_TILE_NAMES = tuple(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3))
TOKENS = {
    QWEN: ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    SMOL: ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_NAMES),
}
PLACEHOLDERS = {QWEN: "<|vision_start|><|image_pad|><|vision_end|>", SMOL: "<image>"}
PROCESSORS = {
    QWEN: {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 2048}},
    SMOL: {"size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 16}},
}
LAYOUT = PatchLayout(4, 2, 256, 2048)


def template(family):
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{PLACEHOLDERS[family]}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}"
    )
    return TEMPLATE.replace("{{ m.content }}", content)


def write_seeing(folder, source=None):
    """A checkpoint with Qwen3.5's image tokens, and no weights."""
    write_model(folder, source or template(QWEN))
    build_tokenizer(control=TOKENS[QWEN]).save(str(folder / "tokenizer.json"))
    return folder


def save_seeing(folder, family, moe=False):
    """In the published layout. A dense Qwen3.5 has an MTP head. Returns transformers' model."""
    tokenizer = build_tokenizer(control=TOKENS[family])
    kind = f"{family}_moe" if moe else family
    image, start, end = map(tokenizer.token_to_id, TOKENS[family][:3])
    vision = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.2}
    if family == QWEN:
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": HIDDEN_SIZE, "num_position_embeddings": 25}
        rope = {"rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [4, 2, 2]}
        text = tiny_config(f"{kind}_text", rope_parameters=rope | {"rope_type": "default"})
        own = {"vision_start_token_id": start, "vision_end_token_id": end}
    else:
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
        text, own = tiny_config("llama"), {"scale_factor": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.to_dict(), vision_config=vision, image_token_id=image, **own
    )
    torch.manual_seed(0)
    model = unsettle(transformers.AutoModelForImageTextToText.from_config(config))
    model.load_state_dict(slow_decay(model.state_dict()))
    model.save_pretrained(folder)
    if kind == QWEN:
        save_hybrid(folder / "donor")
        head = {}
        edit_tensors(folder / "donor", lambda tensors: head.update(tensors) or tensors)
        edit_tensors(folder, lambda own: own | {name: head[name] for name in head if name.startswith("mtp.")})
    save_tokenizer(folder, tokenizer)
    (folder / "chat_template.jinja").write_text(template(family))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
    return model


def reference_inputs(folder, family, text, pictures):
    """What transformers feeds its model for a prompt with one placeholder for each picture."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if family == SMOL:
        scaler = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Idefics3Processor(scaler, tokenizer, image_seq_len=4)
        inputs = processor(text=text, images=[pictures], return_tensors="pt", add_special_tokens=False)
        return {name: inputs[name] for name in ("input_ids", "pixel_values")}
    # Qwen's whole processor needs torchvision, for videos.
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    token, counts = TOKENS[QWEN][0], (inputs["image_grid_thw"].prod(1) // 4).tolist()
    first, *rest = text.split(token)
    text = first + "".join(token * count + after for count, after in zip(counts, rest, strict=True))
    input_ids = tokenizer(text, return_tensors="pt").input_ids
    kinds = (input_ids == tokenizer.convert_tokens_to_ids(token)).int()
    return {**inputs, "input_ids": input_ids, "mm_token_type_ids": kinds}


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def receipt(**prices):
    """A till's receipt for these items, with their total."""
    image = Image.new("RGB", (400, 800), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(40)
    draw.text((200, 80), "CORNER CAFE", "black", font, anchor="mm")
    for line, (name, price) in enumerate([*prices.items(), ("TOTAL", sum(prices.values()))]):
        draw.text((30, 200 + 80 * line), name, "black", font)
        draw.text((370, 200 + 80 * line), f"{price:.2f}", "black", font, anchor="ra")
    return image


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def url_part(image, **fields):
    """Takes a picture, a file's bytes or a URL."""
    url = image if isinstance(image, str) else f"data:image/png;base64,{encoded(image)}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def showing(*items):
    """A user's message, of texts, parts and pictures."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return item if isinstance(item, dict) else url_part(item)

    return {"role": "user", "content": [*map(part, items)]}
