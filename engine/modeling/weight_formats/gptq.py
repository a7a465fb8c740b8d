"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it: [inputs, outputs], packed along the inputs."""

from __future__ import annotations

from typing import Any

from thinkgate.engine.kernels.matrices import Matrix4Bit
from thinkgate.engine.modeling.tensor_files import StoredModule
from thinkgate.engine.modeling.weight_formats.repack import (
    from_integers,
    runs_of_inputs,
    trim,
    unpack,
    words_of,
)


class Gptq:
    name = "GPTQ"

    def __init__(self, settings: dict[str, Any]) -> None:
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        layout = "marlin" if settings.get("is_marlin_format") else layout
        if layout not in ("gptq", "gptq_v2"):
            raise ValueError(f"the layout {layout!r}")
        if (bits := settings.get("bits", 4)) not in (4, 8):
            raise ValueError(f"{bits} bits")
        if (word := settings.get("pack_dtype") or "int32") != "int32":
            raise ValueError(f"words of {word}")
        if settings.get("rotation"):
            raise ValueError("with rotations")
        self._zeros_less_one, self._group_size = layout == "gptq", settings.get("group_size")

    def holds(self, module: StoredModule) -> bool:
        return "qweight" in module

    def shape(self, module: StoredModule) -> tuple[int, int]:
        words, outputs = module.shape("qweight")
        return outputs, module.shape("g_idx")[0] if "g_idx" in module else words * 32 // _bits(module)

    def read(self, module: StoredModule, outputs: range, inputs: range) -> Matrix4Bit:
        (all_outputs, all_inputs), count, bits = self.shape(module), module.shape("scales")[0], _bits(module)
        shape = [len(words_of(range(all_inputs), bits)), all_outputs]
        codes = trim(
            unpack(module.read("qweight", shape, words_of(inputs, bits), outputs).T, bits), inputs, bits
        )
        scales = module.read("scales", [count, all_outputs], range(count), outputs).T
        shape = [count, len(words_of(range(all_outputs), bits))]
        words = module.read("qzeros", shape, range(count), words_of(outputs, bits))
        if self._zeros_less_one:
            # One was taken from each field of the word at once, so a zero borrowed from its neighbour.
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        zeros = trim(unpack(words, bits), outputs, bits).T
        ordered = "g_idx" in module
        groups = module.on_host("g_idx") if ordered else runs_of_inputs(all_inputs, count, [self._group_size])
        return from_integers(codes, scales, zeros, groups[inputs.start : inputs.stop], bits)


def _bits(module: StoredModule) -> int:
    """From the shapes, since `dynamic` in the config may give each layer its own."""
    words, outputs = module.shape("qzeros")[1], module.shape("qweight")[1]
    fitting = (bits for bits in (4, 8) if words == len(words_of(range(outputs), bits)))
    return next(fitting, 32 * words // outputs)
