"""Whatever stands in the way of a vision tower leaves the model serving text, and is said."""

from contextlib import closing

import pytest
import torch

from tests.support.families import edit_tensors
from tests.support.scripted import generate
from tests.support.vision import QWEN, save_seeing
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig
from thinkgate.engine.execution.platform import Memory, Platform
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.engine.vision.loader import Vision

CPU = torch.device("cpu")


def test_each_obstacle_is_named(tmp_path):
    def obstacle(implementation="auto", **settings):
        options = LoadOptions(CPU, torch.float32, 64, implementation)
        vision = Vision.find(EngineConfig("", **settings), Checkpoint.find(str(tmp_path)), options)
        assert (vision.layout is None) == bool(vision.obstacle) == (vision.memory_bytes == 0)
        return vision.obstacle

    save_seeing(tmp_path, QWEN)
    assert not obstacle()
    assert "--language-model-only" in obstacle(language_model_only=True)
    assert "Transformers backend" in obstacle("transformers")
    edit_tensors(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "merger" not in name})
    assert "no unquantized visual.merger" in obstacle()
    (tmp_path / "preprocessor_config.json").unlink()
    assert "preprocessor_config.json" in obstacle()


@pytest.mark.parametrize(("max_pixels", "sees"), [(2048, True), (1 << 25, False)])
def test_a_tower_that_would_stop_start_up_is_left_out(tmp_path, monkeypatch, caplog, max_pixels, sees):
    save_seeing(tmp_path, QWEN)
    monkeypatch.setattr(Platform, "memory", lambda _: Memory(free=1 << 25, total=1 << 25, reserved=0))
    config = EngineConfig(
        str(tmp_path), device="cpu", max_model_len=256, mm_processor_kwargs={"max_pixels": max_pixels}
    )
    with closing((core := build_core(config)).requests):
        assert generate(core, [EngineCoreRequest("text", [1, 2, 3], 4, SamplingParams())])[0].finish
    assert (core.info.image_layout is not None) == sees == ("images of up to" in core.info.summary)
    assert ("Serving no images, because the vision tower needs" in caplog.text) != sees
