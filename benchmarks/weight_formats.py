"""Compares logits on each weight format with transformers', on weights that the format's own library dequantized.

    pip install compressed-tensors gptqmodel autoawq
    python -m benchmarks.weight_formats

The checkpoints are the tests' tiny ones, so this also checks the packers on which those tests rest.
"""

import runpy
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.decoders import load, random_texts, reference_logits, served_logits
from tests.support.families import edit_tensors, save, tiny_model
from tests.support.weight_formats import SCHEMES, quantized_copy

SIZES = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}


def by_compressed_tensors(stored, settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4 import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    weights = settings["config_groups"]["group_0"]["weights"] | {
        "symmetric": "weight_zero_point" not in stored
    }
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    if "weight_global_scale" in stored:
        # Its compressor would round NVFP4 to bfloat16.
        outputs, pairs = stored["weight_packed"].shape
        values = unpack_fp4_from_uint8(stored["weight_packed"], outputs, 2 * pairs, torch.float32)
        scales, global_scale = stored["weight_scale"].float(), stored["weight_global_scale"]
        return dequantize(values, scales, args=scheme.weights, global_scale=global_scale)
    if weights["type"] == "float":
        name = "mxfp4-pack-quantized"
    else:
        name = "pack-quantized" if "weight_packed" in stored else "int-quantized"
        stored["weight_scale"] = stored["weight_scale"].float()
    return BaseCompressor.get_value_from_registry(name).decompress(stored, scheme)["weight"]


def by_compressed_tensors_from_modelopt(stored, _):
    from compressed_tensors.entrypoints.convert.converters import ModelOptNvfp4Converter

    if "weight_scale_2" not in stored:
        return stored["weight"].float() * stored["weight_scale"]
    converted = ModelOptNvfp4Converter(targets=["proj"]).process(
        {f"proj.{key}": each for key, each in stored.items()}
    )
    return by_compressed_tensors({name[5:]: each for name, each in converted.items()}, SCHEMES["NVFP4"][0])


def by_autoawq(stored, settings):
    # The package as a whole needs transformers 4.
    file = Path(find_spec("awq").origin).parent / "utils" / "packing_utils.py"
    dequantize = runpy.run_path(str(file))["dequantize_gemm"]
    return dequantize(
        stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, settings["group_size"]
    ).T


def by_gptqmodel(stored, settings):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    inputs, outputs = len(stored["g_idx"]), stored["scales"].shape[1]
    bits = 32 * len(stored["qweight"]) // inputs
    layer = TorchLinear(bits, settings["group_size"], False, True, inputs, outputs)
    layer.load_state_dict(stored)
    layer.scales = layer.scales.float()
    if settings.get("checkpoint_format") != "gptq_v2":
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    return layer.dequantize_weight().T


LIBRARIES = {
    **dict.fromkeys(
        ["W4A16", "W4A16 with zero points", "W4A16 by channel", "W8A16", "W8A8", "NVFP4", "MXFP4"],
        by_compressed_tensors,
    ),
    "NVFP4 by ModelOpt": by_compressed_tensors_from_modelopt,
    "AWQ": by_autoawq,
    **dict.fromkeys(["GPTQ", "GPTQ v2", "GPTQ in activation order", "GPTQ, mixed"], by_gptqmodel),
}


def dequantized_by_library(plain, packed, scheme):
    modules, weights = defaultdict(dict), {}
    for name, tensor in load_file(packed / "model.safetensors").items():
        module, _, key = name.rpartition(".")
        modules[module][key] = tensor
    for module, stored in modules.items():
        if len(stored) > 1:
            weights[f"{module}.weight"] = LIBRARIES[scheme](stored, SCHEMES[scheme][0]).float()
    edit_tensors(plain, lambda tensors: tensors | weights)
    return AutoModelForCausalLM.from_pretrained(plain)


def dequantized_by_transformers(packed):
    config = AutoConfig.from_pretrained(packed)
    config.quantization_config["dequantize"] = True
    return AutoModelForCausalLM.from_pretrained(packed, config=config, dtype=torch.float32).float()


def main():
    texts, own_families = random_texts([16]), {"gpt-oss": "gpt_oss", "DeepSeek-V4": "deepseek_v4"}
    print("| Format | Library | Relative error of the logits |\n|---|---|---|")
    for scheme in (*LIBRARIES, *own_families):
        with tempfile.TemporaryDirectory() as folder:
            family = own_families.get(scheme, "qwen3_moe")
            sizes = {"moe_intermediate_size": 32} if family == "deepseek_v4" else SIZES
            plain = save(tiny_model(family, **sizes), Path(folder, "plain"))
            packed = quantized_copy(plain, scheme)
            if scheme in own_families:
                library, hf_model = "transformers", dequantized_by_transformers(packed)
            else:
                library, hf_model = (
                    LIBRARIES[scheme].__name__[3:],
                    dequantized_by_library(plain, packed, scheme),
                )
            expected = reference_logits(hf_model, texts)
            error = (served_logits(load(packed), texts) - expected).norm() / expected.norm()
            print(f"| {scheme} | {library} | {error:.0e} |")


if __name__ == "__main__":
    main()
