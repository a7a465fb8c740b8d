"""What `--kv-cache-dtype fp8` costs in agreement at a long context, by the measures of `fidelity`.

The model reads a text with each kind of cache, and the logits of its last positions are compared.
"""

import argparse
import time
from pathlib import Path

import torch

from benchmarks.fidelity import BLOCK_SIZE, CPU, compare
from tests.support.decoders import MAX_NUM_SEQS, make_batch
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.models.loader import load_model

CHUNK = 500


def last_logits(checkpoint, tokens, quantization, fp8):
    options = LoadOptions(CPU, torch.float32, len(tokens), quantization=quantization, fp8_kv_cache=fp8)
    model = load_model(checkpoint, options)
    blocks, started = -(-len(tokens) // BLOCK_SIZE), time.process_time()
    model.allocate_cache(1 + MAX_NUM_SEQS * blocks, BLOCK_SIZE)
    for start in range(0, len(tokens), CHUNK):
        hidden = model.forward(
            make_batch([(0, start, tokens[start : start + CHUNK])], 0, CPU, BLOCK_SIZE, blocks)
        )
    print(f"{model.traits.description}: {time.process_time() - started:.1f} s of CPU time", flush=True)
    return model.logits(hidden)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--text", type=Path, nargs="+", default=sorted(Path("docs").glob("[a-z]*.md")))
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument(
        "--quantization", choices=("int8", "int4"), help="of both runs, which makes them quicker"
    )
    arguments = parser.parse_args()
    checkpoint = Checkpoint.find(arguments.model)
    text = "\n".join(path.read_text() for path in arguments.text)
    tokens = checkpoint.tokenizer.encode(text)[: arguments.tokens]
    if len(tokens) < arguments.tokens:
        parser.error(f"the text has only {len(tokens)} tokens; give a longer --text")
    expected, logits = (last_logits(checkpoint, tokens, arguments.quantization, fp8) for fp8 in (False, True))
    print(
        f"The last {len(logits)} of {len(tokens)} positions\n{'':26}{'largest':>12}{'KL, nats':>12}{'agreement':>12}"
    )
    compare("--kv-cache-dtype fp8", logits, expected)


if __name__ == "__main__":
    main()
