from types import SimpleNamespace

import pytest
import torch

from thinkgate.engine.config import StartupError
from thinkgate.engine.execution import devices


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One whose torch can use no GPU."""
    monkeypatch.setattr(devices, "_ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def plug(vendor, kind):
        slot = tmp_path / "sys/bus/pci/devices" / f"{vendor}{kind}"
        slot.mkdir(parents=True)
        (slot / "vendor").write_text(f"{vendor}\n")
        (slot / "class").write_text(f"{kind}\n")

    return plug


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it.")


@pytest.mark.parametrize(
    ("cuda", "hidden", "reason"),
    [
        (None, False, "built without CUDA"),
        (
            "13.0",
            False,
            "built for CUDA 13.0, cannot use it (The NVIDIA driver on your system is too old (found",
        ),
        ("13.0", True, "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(machine, monkeypatch, caplog, cuda, hidden, reason):
    machine("0x10de", "0x030200")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type == "cpu" and reason in caplog.text
    with pytest.raises(StartupError) as caught:
        devices.choose_device("cuda")
    assert reason in str(caught.value)


def test_nothing_is_said_with_no_gpu_or_where_the_cpu_was_asked_for(machine, caplog):
    machine("0x8086", "0x030000")
    machine("0x10de", "0x040300")
    devices.choose_device("auto")
    machine("0x10de", "0x030000")
    devices.choose_device("cpu")
    assert not caplog.text


def test_a_gpu_that_triton_has_dropped_is_refused_by_name(monkeypatch):
    gpu = SimpleNamespace(name="Tesla T4", major=7, minor=5, multi_processor_count=40)
    stubs = {"is_available": True, "device_count": 1, "set_device": None, "get_device_properties": gpu}
    for name, value in stubs.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(
        StartupError, match=r"The Tesla T4 has compute capability 7\.5, and Triton needs 8\.0"
    ):
        devices.choose_device("auto")
    gpu.major = 8
    assert devices.choose_device("auto") == torch.device("cuda", 0)
