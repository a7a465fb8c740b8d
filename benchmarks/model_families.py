"""Tries the Transformers backend on a tiny random model of every causal family in transformers.

    python -m benchmarks.model_families [FAMILY ...]

Each is served in uneven chunks, with padding and rejected drafts, and its logits are compared with those of
transformers' own whole pass. A family is skipped if the common tiny settings do not give a model that
transformers itself can run. Exits 1 if any logits differ, but for the families in INCONSISTENT.
"""

import sys
import tempfile
from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from tests.support.decoders import load, random_texts, reference_logits, served_logits
from tests.support.families import FAMILIES, LATENT, RECURRENT, ROUTED, tiny_config, unsettle
from thinkgate.engine.config import StartupError, first_line

MAX_PARAMETERS = 10_000_000
TEXTS = random_texts([30, 9])
INCONSISTENT = {"moshi": "its cache has a window, and its whole pass has none"}
ATTEMPTS = (
    {},
    {"head_dim": 8},
    {"head_dim": None, "num_key_value_heads": 4},
    ROUTED | LATENT,
    RECURRENT | {"head_dim": 8},
)


def build(family, folder):
    for changes in ATTEMPTS:
        try:
            config = tiny_config(family, **changes)
            if family not in FAMILIES and hasattr(config, "is_decoder"):
                config.is_decoder = True
            if getattr(config, "sliding_window", None):
                config.sliding_window = 12
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
                    continue
            torch.manual_seed(0)
            unsettle(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
            expected = reference_logits(
                AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), TEXTS
            )
            if expected.isfinite().all():
                return expected
        except Exception:
            continue
    return None


def outcome(family):
    if family in INCONSISTENT:
        return "inconsistent in transformers", INCONSISTENT[family]
    with tempfile.TemporaryDirectory() as folder:
        if (expected := build(family, folder)) is None:
            return "skipped", ""
        try:
            model = load(folder, implementation="transformers")
            error = (served_logits(model, TEXTS) - expected).abs().max() / expected.abs().max()
        except StartupError as error:
            return "refused", str(error).partition(": ")[2]
        except Exception as error:
            return "wrong", first_line(error)
        path = model.traits.description.partition(", ")[2]
        return (path, "") if error < 2e-3 else ("wrong", f"off by {error:.3f} with {path}")


def main():
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    families = defaultdict(list)
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = outcome(family)
        families[verdict].append(family)
        print(f"{family}: {verdict}. {detail}", flush=True)
    for verdict, names in families.items():
        print(f"\n{len(names)}, {verdict}: {', '.join(names)}")
    return int("wrong" in families)


if __name__ == "__main__":
    sys.exit(main())
