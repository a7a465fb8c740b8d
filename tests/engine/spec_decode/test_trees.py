"""Trees of drafts: their shape against a plain search, and every ending at every node."""

import json
import zlib

import numpy as np
import pytest
import torch

from tests.support.scripted import ScriptedModel, generate, reciting, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.execution.buffers import BufferLimits, Buffers
from thinkgate.engine.execution.cuda_graphs import GraphConfig
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.spec_decode.base import Ranking
from thinkgate.engine.spec_decode.trees import TreeBuilder
from thinkgate.engine.state.batch import RowBatch
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format

VOCABULARY, PLATFORM = build_vocabulary(), Platform(torch.device("cpu"))
STOP, PROMPT, GREEDY = VOCABULARY.end_of_turn[0], [1, 2, 3], SamplingParams(temperature=0)
SCHEMA = JsonSchema(json.dumps({"type": "object", "properties": {"age": {"const": 7}}, "required": ["age"]}))


def ancestors_by_skips(place, skips):
    """The places before this one that a node sees, counting the root as 0."""
    return [other for other in range(place) if not skips >> (place - 1 - other) & 1]


@pytest.mark.parametrize(("depth", "width"), [(1, 8), (3, 2), (5, 8), (8, 8)])
def test_a_tree_holds_the_likeliest_paths_and_each_node_sees_its_ancestors_alone(depth, width):
    buffers = Buffers(BufferLimits(2, 128, 16, 16, depth, 128, 2, depth), 64, PLATFORM)
    ranking, table = Ranking(torch.zeros(16, 8, dtype=torch.int32), torch.zeros(16, 8)), buffers.drafts
    builder, generator = (
        TreeBuilder(buffers, ranking, GraphConfig(PLATFORM, 128)),
        np.random.default_rng(depth),
    )
    # Tree 1 is the one that is checked. Each token is unique, and so names its path.
    frontier, chances, fed = [()], {(): 1.0}, [0]
    for level in range(depth):
        given = np.sort(generator.dirichlet(np.ones(9), 16)[:, :8].astype(np.float32))[:, ::-1]
        ranking.chances[:] = torch.tensor(given.copy())
        ranking.tokens[:] = torch.arange(1, 129).view(16, 8) + 128 * level
        lines = np.arange(2 * len(frontier)).reshape(2, -1)
        children = {
            (*path, int(ranking.tokens[line, rank])): np.float32(chances[path]) * given[line, rank]
            for path, line in zip(frontier, lines[1], strict=True)
            for rank in range(8)
        }
        kept = sorted(children, key=children.get, reverse=True)[:16]
        chances |= {path: children[path] for path in kept}
        entries, frontier = builder.grow(level, lines)[1, :width], kept[:width]
        for entry, path in zip(entries, frontier, strict=True) if level + 1 < depth else ():
            seen = ancestors_by_skips(len(fed), int(table.skips[entry]))
            fed.append(int(table.tokens[entry]))
            assert (*(fed[place] for place in seen[1:]), fed[-1]) == path
            assert len(fed) - 1 - table.num_skipped[entry] == len(path)

    entries, shapes = builder.prune(2, depth)
    tokens, parents, depths, has_chance = shapes.wait()[1]
    best = sorted(chances, key=chances.get, reverse=True)[1:64]
    assert has_chance.sum() == 1 + len(best)
    for node, (entry, path) in enumerate(zip(entries[1], best, strict=False), 1):
        seen = ancestors_by_skips(node, int(table.skips[entry]))
        assert (*tokens[seen[1:]], table.tokens[entry]) == path and tokens[node] == path[-1]
        assert (parents[node], depths[node], node - table.num_skipped[entry]) == (
            seen[-1],
            len(path),
            len(path),
        )


def test_a_path_never_forks_where_two_siblings_hold_the_same_token():
    buffers = Buffers(BufferLimits(1, 128, 16, 16, 2, 64, 1, 2), 64, PLATFORM)
    rows, windows = np.array([0]), buffers.windows
    buffers.requests.max_lengths[0], windows.is_tree[0] = 100, True
    drafts, parents, depths = np.array([[[0, 5, 5, 6, 7]], [[0, 0, 0, 1, 2]], [[0, 1, 1, 2, 2]]])
    windows.learn_trees(rows, drafts, parents, depths, np.array([4]))
    paths = windows.walk(RowBatch.single(0, 0, 5), np.int32([5, 6, 7, 8, 9]), np.array([False]))
    assert paths.nodes[0, : paths.counts[0]].tolist() in ([0, 1, 3], [0, 2, 4])


def doubting(script):
    """A drafter whose first choice is wrong at two places in three, and whose second or third is then right."""
    return ScriptedModel(
        VOCABULARY,
        lambda context: [*(200, 201)[: zlib.crc32(bytes([len(context) % 256])) % 3], script(context)],
        1.0,
    )


def reply_to(text, nodes, **fields):
    script = reciting(PROMPT, VOCABULARY.encode(text), STOP)
    speculative = SpeculativeConfig("draft_model", None, None, 3, False, tree_nodes=nodes) if nodes else None
    draft = doubting(script) if nodes else None
    if draft:
        draft.base[:] = -20
    core = scripted_core(VOCABULARY, script, draft, speculative=speculative, reasoning=find_format("qwen3"))
    fields = {"max_tokens": 60, "first_phase": Phase.REASONING} | fields
    (reply,) = generate(core, [EngineCoreRequest("r", PROMPT, sampling=GREEDY, **fields)])
    texts = [(token.id, token.phase, token.reasoning, token.answer) for token in reply.tokens]
    return (texts, reply.finish, reply.last.reasoning_end), reply.last.accepted_tokens


@pytest.mark.parametrize(
    "case",
    [
        lambda n: ("a" * n + '</think>{"age":7}', {"constraint": SCHEMA}),
        lambda n: ("a" * n + "</think>Some text", {}),
        lambda n: ("a" * n + '<|im_end|>{"age":7}', {"constraint": SCHEMA}),
        lambda n: ("a" * n + "<|im_end|>Some text", {"conversation": True}),
        lambda n: ("a" * n + 'a{"age":7}', {"constraint": SCHEMA, "thinking_budget": n}),
        lambda n: (
            "a" * n + "baaaa",
            {"stop_token_ids": tuple(VOCABULARY.encode("b")), "first_phase": Phase.ANSWER},
        ),
        lambda n: ("a" * 30, {"max_tokens": n}),
    ],
    ids=["marker", "free answer", "end of turn", "closing", "budget", "stop", "limit"],
)
def test_an_ending_at_any_node_gives_the_tokens_of_plain_decoding(case):
    for count in range(5, 10):
        text, fields = case(count)
        (plain, _), (with_trees, accepted) = (reply_to(text, nodes, **fields) for nodes in (None, 39))
        assert with_trees == plain and accepted >= 3


def test_a_tree_commits_more_than_a_chain_whose_first_choices_are_wrong():
    accepted = [reply_to("a" * 60, nodes)[1] for nodes in (1, 39)]
    assert accepted[1] >= 42 and accepted[0] < 25
