"""Packs a model as W4A16 with compressed-tensors, rounding to the nearest level with no calibration data.

pip install compressed-tensors
python -m benchmarks.pack_w4a16 HuggingFaceTB/SmolLM3-3B packed
"""

import argparse
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

from thinkgate.engine.checkpoint import Checkpoint


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    checkpoint, scheme = Checkpoint.find(arguments.model), preset_name_to_scheme("W4A16_ASYM", ["Linear"])
    hf_model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.bfloat16).requires_grad_(
        False
    )
    apply_quantization_config(
        hf_model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for module in hf_model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.unflatten(1, (-1, scheme.weights.group_size))
            scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            module.weight_scale.data.copy_(scales)
            module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(hf_model, quantization_format="pack-quantized")
    compressor.compress_model(hf_model)
    hf_model.save_pretrained(arguments.output)
    compressor.update_config(str(arguments.output))
    checkpoint.tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
