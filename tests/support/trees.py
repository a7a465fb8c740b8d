"""Random trees of drafts, and batches that hold them."""

from dataclasses import replace

import torch


def random_paths(rng, count):
    """For each node of a tree, the nodes from the root to itself. A parent comes before its children."""
    paths = [[0]]
    for node in range(1, count):
        paths.append([*paths[rng.choice([node - 1, rng.randrange(node)])], node])
    return paths


def skip_words(paths):
    return [
        sum(1 << (path[-1] - 1 - other) for other in range(path[-1]) if other not in path) for path in paths
    ]


def with_skips(batch, words):
    """`batch` is a `Batch` or attention's metadata. Tokens that have no word skip nothing."""
    words = words + [0] * (len(batch.positions) - len(words))
    fields = {"skips": torch.tensor(words, device=batch.positions.device)}
    if hasattr(batch, "rope_positions"):
        fields["rope_positions"] = batch.positions - batch.positions.new_tensor([*map(int.bit_count, words)])
    return replace(batch, **fields)
