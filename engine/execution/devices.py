"""Chooses the device. A GPU that cannot be used is never passed over in silence."""

from __future__ import annotations

import logging
import os
import warnings
from pathlib import Path

import torch

from thinkgate.engine.config import StartupError, first_line
from thinkgate.engine.kernels.gpu.hardware import MIN_CAPABILITY, Gpu

logger = logging.getLogger(__name__)

_ROOT = Path("/")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and _has_nvidia_gpu():
            logger.warning("This machine has an NVIDIA GPU, but the CPU is serving: %s.", _why_no_cuda())
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise StartupError(f"--device {name!r} is not a device; use auto, cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise StartupError(f"--device {name!r} is not supported; use auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        raise StartupError(f"--device {name!r} was asked for, but {_why_no_cuda()}; or try --device cpu.")
    index, count = device.index or 0, torch.cuda.device_count()
    if index >= count:
        raise StartupError(f"--device {name!r} was asked for, but torch sees {count} GPUs; try --device cpu.")
    return take_gpu(torch.device("cuda", index))


def take_gpu(device: torch.device) -> torch.device:
    """Make it this process's device, unless Triton cannot compile for it."""
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        raise StartupError(f"Cannot use GPU {device.index}: {first_line(error)}") from error
    gpu = Gpu.of(device)
    if torch.version.hip:
        raise StartupError(
            f"The {gpu.name} is an AMD GPU, and the kernels are for NVIDIA's; use --device cpu."
        )
    if gpu.capability < MIN_CAPABILITY:
        raise StartupError(
            f"The {gpu.name} has compute capability {gpu.capability / 10}, and Triton needs "
            f"{MIN_CAPABILITY / 10} or later (A100, A10, RTX 30 series); use a newer GPU, or --device cpu."
        )
    return device


def _has_nvidia_gpu() -> bool:
    """By its driver, as a container or WSL shows it, or else on the PCI bus."""
    if any((_ROOT / path).exists() for path in ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")):
        return True
    return any(
        (each / "vendor").read_text().startswith(_NVIDIA)
        and (each / "class").read_text().startswith(_DISPLAY_CLASS)
        for each in _ROOT.glob("sys/bus/pci/devices/*")
    )


def _why_no_cuda() -> str:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides every GPU; unset it"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
        reason = "it finds no GPU"
    except RuntimeError as error:
        reason = first_line(error).split(". ")[0].rstrip(".")
    return (
        f"torch, built for CUDA {torch.version.cuda}, cannot use it ({reason}); install a driver for that version, "
        "give a container --gpus all, or take the torch that suits the driver from https://download.pytorch.org/whl"
    )
