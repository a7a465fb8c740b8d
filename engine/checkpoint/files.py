"""What a checkpoint's files hold: the tensors in their headers, or the reason that they cannot be served."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from thinkgate.engine.config import StartupError, first_line

INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
# transformers cannot load a draft head, so the tensors are copied as they are. Tied ones must not share memory.
_CONVERSION = (
    "import glob, torch, safetensors.torch as st; st.save_file({name: tensor.contiguous().clone() "
    "for file in glob.glob('%s') for name, tensor in torch.load(file, 'cpu', weights_only=True).items()}, "
    "'model.safetensors')"
)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    """As safetensors names it, such as BF16."""
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def read_headers(folder: Path, listed: Collection[str]) -> dict[str, StoredTensor]:
    """By name. The `listed` files are read last, and so win over a stray file with the same tensors."""
    paths = sorted(folder.glob("*.safetensors"), key=lambda path: (path.name in listed, path.name))
    # Mistral ships a second copy of the weights, under names of its own.
    paths = [path for path in paths if not path.name.startswith("consolidated")] or paths
    tensors = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118  (not a dictionary)
                    header = file.get_slice(name)
                    tensors[name] = StoredTensor(path, name, header.get_dtype(), tuple(header.get_shape()))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Cannot read the weights in {path}: {first_line(error)}.") from error
    return tensors


def refuse_other_kinds(model: str, files: Collection[str]) -> None:
    """Say what these files are, and what to do, if they are a known kind of model that is not served."""
    suffixes = {Path(file).suffix.lower() for file in files}
    if "adapter_config.json" in files and "config.json" not in files:
        raise StartupError(
            f"The model {model!r} is a LoRA adapter, and adapters are not served; merge it into its base model "
            "with peft's merge_and_unload(), and serve what save_pretrained() writes."
        )
    if ".safetensors" in suffixes:
        return
    if ".gguf" in suffixes:
        raise StartupError(
            f"The model {model!r} is in GGUF, llama.cpp's format, which is not read; serve a safetensors copy of "
            "it, such as one with AWQ, GPTQ or W4A16 in its name, or the original with --quantization int4."
        )
    if pickled := next((suffix for suffix in _PICKLES if suffix in suffixes), None):
        pattern = (
            "pytorch_model*.bin" if any(file.startswith("pytorch_model") for file in files) else f"*{pickled}"
        )
        download = "" if Path(model).expanduser().exists() else "get it with `hf download --local-dir`, "
        raise StartupError(
            f"The model {model!r} has no .safetensors files, only pickles, which can run code and are never "
            f'opened; if you trust it, {download}run this in its folder, and name that folder: python -c "'
            f'{_CONVERSION % pattern}"'
        )
