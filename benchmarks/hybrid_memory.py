"""The table of Qwen3.5-27B in docs/models.md: start-up and a long prompt at full size, on a simulated GPU."""

import argparse
import tempfile
from pathlib import Path

from tests.support.fake_cuda import GIB, FakeGpu
from tests.support.gpus import GPUS, QWEN3_5_27B
from tests.support.hybrids import save_hollow_w4a16
from thinkgate.engine.config import LOOKUP_ONLY, EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams

CONTEXT = 16384


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=GPUS, default="RTX 4090")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--mtp", action="store_true", help="with 3 drafts")
    parser.add_argument("--quantization", choices=["int8"], help="of the embedding and the LM head")
    parser.add_argument("--max-num-seqs", type=int, default=EngineConfig.max_num_seqs)
    arguments = parser.parse_args()
    speculative = SpeculativeConfig("mtp", num_speculative_tokens=3) if arguments.mtp else LOOKUP_ONLY
    with tempfile.TemporaryDirectory() as work:
        model = save_hollow_w4a16(Path(work), QWEN3_5_27B, arguments.group_size)
        settings = {
            "max_model_len": CONTEXT,
            "speculative": speculative,
            "quantization": arguments.quantization,
        }
        settings["max_num_seqs"] = arguments.max_num_seqs
        with FakeGpu(arguments.gpu) as gpu:
            core = gpu.start(EngineConfig(model, **settings))
            print(core.info.summary)
            for number, length in enumerate([20, 30, CONTEXT - 200]):
                core.requests.add(EngineCoreRequest(str(number), [70] * length, 12, SamplingParams()))
            while core.step(lambda outputs, stats: None):
                pass
            core.requests.close()
    print(f"Peak: {gpu.memory.peak / GIB:.1f} GiB of {gpu.memory.total / GIB:.1f}")


if __name__ == "__main__":
    main()
