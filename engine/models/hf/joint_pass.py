"""One pass for several requests that each have a cache of their own.

Norms, MLPs and experts treat all tokens alike, so they run once, on the requests' tokens end to end. Only a layer's
mixers, the modules that take the cache, run for each request in turn. They are given the mask, the positions and the
cache that a pass for that request alone would have given them.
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

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Chunk:
    """One request's share of a pass."""

    inputs: Tensor
    start: int
    """The length of its cache."""
    cache: Any

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.start, self.start + len(self.inputs), device=self.inputs.device)


@dataclass(frozen=True)
class _ByTurn:
    """An argument that a layer is expected to hand to its mixers unread. One that reads it fails the trial."""

    values: Sequence[Any]


class _Recorded(Exception):
    """The last layer has been called."""


class JointPass:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._mixers = [part for layer in backbone.layers for part in layer.children() if _takes_cache(part)]
        if not self._mixers:
            raise ValueError("No module of a layer takes the cache.")

    def __call__(self, chunks: Sequence[Chunk]) -> Sequence[Tensor]:
        """Each chunk's hidden states. The caches are extended in place."""
        calls, lengths = (
            [self._layer_calls(chunk) for chunk in chunks],
            [len(chunk.inputs) for chunk in chunks],
        )
        with ExitStack() as changes:
            for layer, own in zip(self._backbone.layers, zip(*calls, strict=True), strict=True):
                changes.enter_context(layer.register_forward_pre_hook(partial(_join, own), with_kwargs=True))
            for mixer in self._mixers:
                changes.enter_context(_replacing(mixer, partial(_in_turn, mixer.forward, lengths)))
            inputs = torch.cat([chunk.inputs for chunk in chunks])
            positions = torch.cat([chunk.positions for chunk in chunks])
            return self._backbone(inputs, positions, use_cache=False)[0].split(lengths)

    def _layer_calls(self, chunk: Chunk) -> list[Call]:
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
            arguments = {str(backbone.cache_keyword): chunk.cache}
            backbone(chunk.inputs, chunk.positions, use_cache=True, **arguments)
        return calls


def _join(calls: Sequence[Call], _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    """A layer's arguments in the joint pass. The hidden states, and the ids that some routers hash, are the batch's."""

    def joined(values: Sequence[Any]) -> Any:
        return values[0] if all(value is values[0] for value in values) else _ByTurn(values)

    positional = [joined(values) for values in zip(*(call[0][1:] for call in calls), strict=True)]
    named = {name: joined([call[1][name] for call in calls]) for name in calls[0][1]}
    shared = {name: keywords[name] for name in ("hidden_states", "input_ids") if name in keywords}
    return (*arguments[:1], *positional), named | shared


def _in_turn(forward: Callable[..., Any], lengths: list[int], *arguments: Any, **keywords: Any) -> Any:
    states = arguments[0] if arguments else keywords["hidden_states"]
    outputs = []
    for index, own_states in enumerate(states.split(lengths, 1)):
        own = partial(_own, index, states, own_states)
        outputs.append(
            forward(*map(own, arguments), **{name: own(value) for name, value in keywords.items()})
        )
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs, 1)
    hidden, *rest = zip(*outputs, strict=True)
    return torch.cat(hidden, 1), *map(_ByTurn, rest)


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
