"""Compares the engine's block drafters with their authors' code, on tiny random checkpoints.

    pip install --no-deps dflash==0.1.0 speculators==0.9.0
    python -m benchmarks.block_oracles

The backbone and DFlash 2 are those of z-lab's package, loaded from the same files. DSpark's heads are speculators'.
"""

import runpy
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature

from tests.support.block_drafters import MASK_TOKEN, RANK, ROWS, TinyBlockDrafter, load_pair
from tests.support.decoders import make_batch, random_texts
from tests.support.families import HIDDEN_SIZE, VOCAB_SIZE, edit_config, save, tiny_model

TEXT = random_texts([24])[0]
BLOCK = [TEXT[-1]] + [MASK_TOKEN] * (ROWS - 1)
CASES = {
    "DFlash": ("dflash", {}),
    "DFlash with a causal window": ("dflash", {"window": 6}),
    "DFlash 2": ("dflash2", {"window": 7, "output_multiplier": 0.7, "final_logit_softcapping": 3.0}),
    "DSpark": ("dspark", {}),
    "DSpark, gated": ("dspark", {"markov_head_type": "gated"}),
}


def their_states(folder, hf_model, kind):
    model = (DFlash2DraftModel if kind == "dflash2" else DFlashDraftModel).from_pretrained(folder)
    streams = hf_model(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states
    states = model(
        position_ids=torch.arange(len(TEXT) - 1 + ROWS)[None],
        noise_embedding=hf_model.model.embed_tokens(torch.tensor([BLOCK])),
        target_hidden=extract_context_feature(streams, model.target_layer_ids),
    )
    return model, states[:, int(kind != "dspark") :]


def their_dspark(tensors, states, previous, head_type):
    """The bias and the confidence. The package itself needs its training dependencies to import."""
    heads = runpy.run_path(
        Path(find_spec("speculators").origin).parent / "models/dspark/model_definitions.py"
    )
    sizes = {"verifier_vocab_size": VOCAB_SIZE, "draft_vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN_SIZE}
    markov = heads["MarkovHead"](**sizes, markov_rank=RANK, head_type=head_type)
    both = torch.nn.ModuleDict(
        {"markov_head": markov, "confidence_head": heads["ConfidenceHead"](HIDDEN_SIZE + RANK)}
    )
    both.load_state_dict({name: tensors[name] for name in both.state_dict()})
    confidence = both.confidence_head(torch.cat([states, markov.prev_embeddings(previous)], -1)).sigmoid()
    return markov.block_bias(prev_token_ids=previous, hidden_states=states)[0], confidence[0]


def error(folder, hf_model, kind, keys):
    """The largest, over logits and confidence. For DFlash 2, over the probabilities of its candidates."""
    tensors = TinyBlockDrafter(folder / "drafter", hf_model, kind, **keys).tensors
    edit_config(folder / "drafter", num_target_layers=4, **{"is_causal": False} if kind == "dflash2" else {})
    target, model = load_pair(folder / "target", folder / "drafter")
    batch = make_batch([(0, 0, TEXT[:-1])])
    model.store_context(batch, target.forward(batch))
    states = model.forward(make_batch([(0, len(TEXT) - 1, BLOCK)]))[model.block.first_draft_row :]
    score, previous = model.scorer(states, model.draft_logits(states)), torch.tensor(TEXT[-len(states) :])

    theirs, expected_states = their_states(folder / "drafter", hf_model, kind)
    if kind == "dflash2":
        path, candidates, expected = theirs.propose(
            expected_states, torch.tensor(TEXT[-1:]), hf_model.lm_head, 1.0
        )
        ours = score(slice(None), torch.tensor([TEXT[-1], *path[0, :-1]])).softmax(-1)
        return (ours.gather(1, candidates[0]) - expected[0]).abs().max()
    errors = score(slice(None), previous) - theirs.compute_logits(expected_states, hf_model.lm_head)[0]
    if kind == "dspark":
        bias, confidence = their_dspark(
            tensors, expected_states, previous[None], keys.get("markov_head_type", "vanilla")
        )
        errors = torch.cat([(errors - bias).flatten(), model.confidence(states, previous) - confidence])
    return errors.abs().max()


@torch.no_grad()
def main():
    hf_model, errors = tiny_model("qwen3"), {}
    with tempfile.TemporaryDirectory() as work:
        save(hf_model, Path(work, "target"))
        for name, (kind, keys) in CASES.items():
            errors[name] = float(error(Path(work), hf_model, kind, keys))
    print(*(f"{name}: {value:.1e}" for name, value in errors.items()), sep="\n")
    return int(not all(value < 1e-4 for value in errors.values()))


if __name__ == "__main__":
    sys.exit(main())
