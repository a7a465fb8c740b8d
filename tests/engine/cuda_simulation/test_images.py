"""The vision towers at their published sizes, on a GPU that is not there."""

import json
from contextlib import closing

import pytest
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import save_tokenizer
from tests.support.gpus import QWEN3_5_27B
from tests.support.vision import QWEN, SMOL, file_of
from thinkgate.engine.config import EngineConfig
from thinkgate.engine.protocol import EngineCoreRequest, PromptImage, SamplingParams

fake_cuda = pytest.importorskip("tests.support.fake_cuda")

IMAGE_TOKEN = 5
CONFIGS = {
    QWEN: {
        "text_config": QWEN3_5_27B
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        "vision_config": {
            "depth": 2,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "out_hidden_size": 5120,
        },
    },
    SMOL: {
        "text_config": {"hidden_size": 576, "num_attention_heads": 9, "num_hidden_layers": 2},
        "vision_config": {"num_hidden_layers": 2, "hidden_size": 768, "image_size": 512, "patch_size": 16},
        "scale_factor": 4,
    },
}


def save(folder, family):
    config = transformers.AutoConfig.for_model(
        family, dtype="bfloat16", image_token_id=IMAGE_TOKEN, **CONFIGS[family]
    )
    with torch.device("meta"):
        network = transformers.AutoModelForImageTextToText.from_config(config)
    config.save_pretrained(folder)
    save_tokenizer(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_normalize": False}))
    return fake_cuda.save_holes(folder, {name: each.shape for name, each in network.named_parameters()})


def largest_image(layout):
    count, data = layout.max_tokens, file_of(Image.new("1", (2048, 2048)))
    image = PromptImage(data, b"digest", False, layout.grid(2048, 2048), count, 1, 1 + count)
    return EngineCoreRequest("image", [70, *[IMAGE_TOKEN] * count, 70], 2, SamplingParams(), images=(image,))


@pytest.mark.parametrize("family", [QWEN, pytest.param(SMOL, marks=pytest.mark.slow)])
def test_the_largest_image_compiles_nothing_waits_for_nothing_and_fits_the_plan(tmp_path, family):
    config, outputs = EngineConfig(save(tmp_path, family), max_num_seqs=64), []
    with fake_cuda.FakeGpu("L4") as gpu, closing((core := gpu.start(config)).requests):
        core.requests.add(largest_image(core.info.image_layout))
        while not outputs:
            core.requests.drain_inbox()
            if not core.step(
                lambda sent, _: outputs.extend(each for each in sent if each.finish or each.error)
            ):
                outputs or core.requests.inbox.get(timeout=60)()
        assert outputs[0].finish, outputs[0].error
        assert gpu.memory.peak < 0.905 * gpu.memory.total
