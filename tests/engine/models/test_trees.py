import random

import pytest
import torch

from tests.support.decoders import MIXTURE, load, make_batch, random_texts, save_tiny
from tests.support.families import FAMILIES
from tests.support.kernels import DEVICE, TRITON
from tests.support.trees import random_paths, skip_words, with_skips
from thinkgate.engine.kernels.dispatch import CPU_KERNELS_VARIABLE

MODELS = {
    "window": ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "experts": ("qwen3_moe", MIXTURE),
    "sinks": ("gpt_oss", {"sliding_window": 5, "num_local_experts": 4, "head_dim": 16}),
    "indexer": ("deepseek_v32", FAMILIES["deepseek_v32"]),
}


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("window", "C"),
        ("window", "torch"),
        ("window", "Triton"),
        ("experts", "C"),
        ("sinks", "C"),
        ("indexer", "C"),
    ],
)
def test_logits_under_a_tree_and_after_it_are_those_of_plain_decoding(tmp_path, monkeypatch, name, kernels):
    device = DEVICE if kernels == "Triton" else "cpu"
    if kernels == "Triton":
        monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: TRITON)
    monkeypatch.setenv(CPU_KERNELS_VARIABLE, "torch" if kernels == "torch" else "")
    family, settings = MODELS[name]
    save_tiny(tmp_path, family, **settings)
    model, (prompt, nodes) = load(tmp_path, device), random_texts([9, 11])
    assert model.traits.takes_trees
    paths = random_paths(random.Random(3), len(nodes))
    tolerance = 0 if kernels == "C" and name != "indexer" else 1e-4

    def run(runs, words=None):
        batch = make_batch(runs, 1, device)
        return model.logits(model.forward(batch if words is None else with_skips(batch, words)))[:-1]

    def plain(tokens):
        return run([(1, len(prompt), tokens)])

    words = skip_words(paths)
    first = run([(1, 0, prompt), (0, 0, prompt + nodes[:6])], [0] * 2 * len(prompt) + words[:6])
    logits = torch.cat([first[-6:], run([(0, len(prompt) + 6, nodes[6:])], words[6:])])
    leaves = [path for path in paths if not any(path[-1] in other[:-1] for other in paths)]
    assert len(leaves) > 2
    for path in leaves:
        expected = plain([nodes[node] for node in path])
        torch.testing.assert_close(logits[path], expected, atol=tolerance, rtol=tolerance)

    path, slots = paths[-1], make_batch([(0, len(prompt), nodes)], 1, device).slot_mapping
    model.move_kv(slots[[*path, -1]], slots[[*range(len(path)), -1]])
    expected = plain([*(nodes[node] for node in path), 5])[-1:]
    following = run([(0, len(prompt) + len(path), [5])])
    torch.testing.assert_close(following, expected, atol=tolerance, rtol=tolerance)
