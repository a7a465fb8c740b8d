"""One pass for several requests that each have a cache of their own.

Norms, MLPs and experts treat all tokens alike, so they run once, on the requests' tokens end to end. Only a layer's
mixers, the modules that take the cache, run for each request in turn. They are given the mask, the positions and the
cache that a pass for that request alone would have given them. With `stacking`, a turn serves several requests.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinkgate.engine.models.hf.backbone import CACHE_KEYWORDS, Backbone
from thinkgate.engine.models.hf.stacking import Chunk, Rows, StackedRows, plan_stacks

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class _ByTurn:
    """An argument that a layer is expected to hand to its mixers unread. One that reads it fails the trial."""

    values: Sequence[Any]


class _Recorded(Exception):
    """The last layer has been called."""


class JointPass:
    def __init__(self, backbone: Backbone, stacking: bool) -> None:
        self._backbone, self._stacking = backbone, stacking
        self._mixers = [part for layer in backbone.layers for part in layer.children() if _takes_cache(part)]
        if not self._mixers:
            raise ValueError("No module of a layer takes the cache.")

    def __call__(self, chunks: Sequence[Chunk]) -> Sequence[Tensor]:
        """Each chunk's hidden states. The caches are extended in place."""
        groups = plan_stacks(chunks) if self._stacking else [[index] for index in range(len(chunks))]
        turns = [self._rows([chunks[index] for index in group]) for group in groups]
        calls = [self._layer_calls(rows) for rows in turns]
        with ExitStack() as changes:
            for layer, own in zip(self._backbone.layers, zip(*calls, strict=True), strict=True):
                changes.enter_context(layer.register_forward_pre_hook(partial(_join, own), with_kwargs=True))
            for mixer in self._mixers:
                changes.enter_context(_replacing(mixer, partial(_in_turn, mixer.forward, turns)))
            inputs = torch.cat([rows.inputs for rows in turns])
            positions = torch.cat([rows.positions for rows in turns])
            hidden = self._backbone(inputs, positions, use_cache=False)[0]
        for rows in turns:
            rows.write_back()
        order = [index for group in groups for index in group]
        parts = dict(zip(order, hidden.split([len(chunks[index].inputs) for index in order]), strict=True))
        return [parts[index] for index in range(len(chunks))]

    def _rows(self, chunks: Sequence[Chunk]) -> Rows:
        return Rows(chunks) if len(chunks) == 1 else StackedRows(chunks, self._backbone.config)

    def _layer_calls(self, rows: Rows) -> list[Call]:
        """What each layer would be given, from a pass in which the layers do nothing."""
        backbone, calls = self._backbone, list[Call]()

        def record(*arguments: Any, **keywords: Any) -> Tensor:
            calls.append((arguments, keywords))
            if len(calls) == len(backbone.layers):
                raise _Recorded
            return arguments[0] if arguments else keywords["hidden_states"]

        with ExitStack() as changes, suppress(_Recorded):
            for layer in backbone.layers:
                changes.enter_context(_replacing(layer, record))
            arguments = {str(backbone.cache_keyword): rows.cache, **rows.arguments}
            backbone.run_rows(rows.pad(rows.inputs), rows.pad(rows.positions), use_cache=True, **arguments)
        return calls


def _join(calls: Sequence[Call], _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    """A layer's arguments in the joint pass. The hidden states, and the ids that some routers hash, are the batch's."""

    def joined(values: Sequence[Any]) -> Any:
        return values[0] if all(value is values[0] for value in values) else _ByTurn(values)

    positional = [joined(values) for values in zip(*(call[0][1:] for call in calls), strict=True)]
    named = {name: joined([call[1][name] for call in calls]) for name in calls[0][1]}
    shared = {name: keywords[name] for name in ("hidden_states", "input_ids") if name in keywords}
    return (*arguments[:1], *positional), named | shared


def _in_turn(forward: Callable[..., Any], turns: Sequence[Rows], *arguments: Any, **keywords: Any) -> Any:
    states = arguments[0] if arguments else keywords["hidden_states"]
    outputs, hidden = [], []
    for index, own_states in enumerate(states[0].split([len(rows.inputs) for rows in turns])):
        own = partial(_own, index, states, turns[index].pad(own_states))
        output = forward(*map(own, arguments), **{name: own(value) for name, value in keywords.items()})
        hidden.append(turns[index].unpad(output if isinstance(output, Tensor) else output[0]))
        outputs.append(output)
    if isinstance(outputs[0], Tensor):
        return torch.cat(hidden)[None]
    return torch.cat(hidden)[None], *map(_ByTurn, list(zip(*outputs, strict=True))[1:])


def _own(index: int, states: Tensor, own_states: Tensor, value: Any) -> Any:
    return own_states if value is states else value.values[index] if isinstance(value, _ByTurn) else value


def _takes_cache(module: nn.Module) -> bool:
    return not {*CACHE_KEYWORDS, "layer_past"}.isdisjoint(inspect.signature(module.forward).parameters)


@contextmanager
def _replacing(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
