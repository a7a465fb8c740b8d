"""What a worker process does: repair tools' schemas, prove that a constraint compiles, and validate answers."""

from __future__ import annotations

import json
import pickle
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache

from thinkgate.grammar.backends.guidance import DEAD_END, Guidance
from thinkgate.grammar.backends.key_scanner import KeySyntax
from thinkgate.grammar.backends.probe import slowest_mask
from thinkgate.grammar.backends.time_limit import QUICK_SECONDS, SLOW_SECONDS
from thinkgate.grammar.backends.xgrammar import XGrammar
from thinkgate.grammar.constraints import (
    Constraint,
    ConstraintError,
    Ebnf,
    GrammarSettings,
    JsonSchema,
    Tool,
    ToolUse,
)
from thinkgate.grammar.frontend.lowering import Lowered, lower
from thinkgate.grammar.frontend.text_constraints import as_lark
from thinkgate.grammar.ir.emit import NotExpressible, to_ebnf, to_lark
from thinkgate.grammar.json_schema.findings import Findings, SchemaError
from thinkgate.grammar.json_schema.repair import repair_schema
from thinkgate.grammar.json_schema.translator import KeyUse
from thinkgate.grammar.matcher import Matcher, MatcherError
from thinkgate.grammar.overruling import objections
from thinkgate.grammar.tools import find_call_format
from thinkgate.grammar.validation.answers import CallsValidator, answer_validator
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.protocol import Compiled, Report, needs_xgrammar

_MAX_VALIDATORS = 256
_MAX_REPAIRS = 4096
_LARGE_CHARACTERS = 100_000
"""A grammar with more Lark than this is probed."""
_HUGE_CHARACTERS = 1_000_000
"""And one with more than this is taken as slow, since a probe sees little of it."""


class Jobs:
    objections = staticmethod(objections)

    def __init__(self, tokenizer_info: TokenizerInfo, settings: GrammarSettings) -> None:
        self._tokenizer_info, self._settings = tokenizer_info, settings
        self._guidance = Guidance(tokenizer_info)
        self._validator = lru_cache(_MAX_VALIDATORS)(
            lambda constraint: answer_validator(constraint, tokenizer_info)
        )

    @cached_property
    def xgrammar(self) -> XGrammar:
        return XGrammar(self._tokenizer_info)

    def warm(self) -> None:
        """Fill the tables that most schemas need, so that every worker starts with them."""
        properties = {name: {"format": name} for name in ("date", "date-time", "email", "uri", "uuid")}
        properties["text"] = {"pattern": r"^\d\w\s.$"}
        sample = JsonSchema(json.dumps({"type": "object", "properties": properties}))
        self.compile(sample)
        self.check(sample, b"{}")

    def compile(self, constraint: Constraint) -> Compiled:
        return self._compile(constraint)[0]

    def report(self, schema: JsonSchema | Tool) -> Report:
        start = time.perf_counter()
        try:
            compiled, findings = self._compile(
                ToolUse("hermes", (schema,), "required") if isinstance(schema, Tool) else schema
            )
        except ConstraintError as error:
            refused = (error.finding,) if isinstance(error, SchemaError) else ()
            return Report(time.perf_counter() - start, error=str(error), refused=refused)
        return Report(time.perf_counter() - start, compiled.backend, findings)

    def repair(self, schemas: list[str]) -> list[str | None]:
        """The JSON text of each tool's schema as it is to be read, or None where that is what was sent."""
        return list(map(_repaired, schemas))

    def check(self, constraint: Constraint, answer: bytes, cut: bool = False) -> str | None:
        try:
            validator = self._validator(constraint)
            if cut:
                return validator.cut_violation(answer) if isinstance(validator, CallsValidator) else None
            return validator(answer.decode())
        except UnicodeDecodeError as error:
            return f"it is not UTF-8 at byte {error.start}"
        except RecursionError:
            return "it is nested too deeply to be validated"

    def _compile(self, constraint: Constraint) -> tuple[Compiled, Findings]:
        if isinstance(constraint, Ebnf):
            return self._grammar(constraint), Findings()
        lowered = lower(constraint, self._tokenizer_info, self._settings.any_whitespace)
        compiled = None
        if needs_xgrammar(constraint, self._settings):
            with suppress(NotExpressible):
                compiled = self._on_xgrammar(to_ebnf(lowered.start), lowered.is_predictable)
        if compiled is None:
            compiled = self._on_guidance(to_lark(lowered.start), lowered.is_predictable)
            compiled = replace(compiled, rules=_cacheable_rules(lowered, compiled))
        keys = _key_syntax(constraint, lowered.keys)
        return replace(compiled, checked_afterwards=lowered.checked_afterwards, keys=keys), lowered.findings

    def _grammar(self, grammar: Ebnf) -> Compiled:
        if needs_xgrammar(grammar, self._settings):
            with suppress(NotExpressible):
                return self._on_xgrammar(grammar.text, is_predictable=False)
        lark = as_lark(grammar.text) + '\n%llguidance {"no_forcing": true}\n'
        return self._on_guidance(lark, is_predictable=False)

    def _on_guidance(self, lark: str, is_predictable: bool) -> Compiled:
        masks = self._guidance.load(lark)
        slow = not is_predictable or len(lark) > _HUGE_CHARACTERS
        if slow or len(lark) > _LARGE_CHARACTERS:
            try:
                slow |= self._probe(masks.matcher()) > QUICK_SECONDS
            except MatcherError as error:
                # A client's grammar may have a dead end that its answers never reach.
                if DEAD_END not in str(error):
                    raise ConstraintError(str(error)) from error
        return Compiled("guidance", lark, slow=slow)

    def _on_xgrammar(self, ebnf: str, is_predictable: bool) -> Compiled:
        masks = self.xgrammar.compile(ebnf)
        try:
            seconds = self._probe(masks.matcher())
        except MatcherError as error:
            raise ConstraintError(str(error)) from error
        if seconds > SLOW_SECONDS:
            raise NotExpressible
        return Compiled("xgrammar", masks.serialize(), slow=not is_predictable or seconds > QUICK_SECONDS)

    def _probe(self, matcher: Matcher) -> float:
        return slowest_mask(matcher, len(self._tokenizer_info.pieces), self._tokenizer_info.end_of_turn)


@lru_cache(_MAX_REPAIRS)
def _repaired(source: str) -> str | None:
    schema, readings = repair_schema(json.loads(source))
    return json.dumps(schema) if readings else None


def _cacheable_rules(lowered: Lowered, compiled: Compiled) -> bytes | None:
    """None where the engine would pause to load them, or where the automaton is stricter than the masks."""
    if not (compiled.slow or lowered.keys.is_large or len(compiled.source) > _LARGE_CHARACTERS):
        with suppress(RecursionError):
            return pickle.dumps(lowered.start)
    return None


def _key_syntax(constraint: Constraint, keys: KeyUse) -> KeySyntax | None:
    if not (keys.is_open or keys.is_large) or not isinstance(constraint, JsonSchema | ToolUse):
        return None
    # In JSON a key is escaped, and in the other styles it is bare.
    names = [text for key in keys.declared for text in (key, json.dumps(key, ensure_ascii=False)[1:-1])]
    declared = tuple(sorted(_encoded(names))) if keys.is_large or keys.is_narrow else ()
    syntax = KeySyntax(
        is_json=True,
        declared=declared,
        is_open=keys.is_open,
        is_narrow=keys.is_narrow,
        is_large=keys.is_large,
    )
    if isinstance(constraint, JsonSchema):
        return syntax
    form = find_call_format(constraint.call_format)
    return replace(
        syntax,
        is_json=isinstance(constraint.answer, JsonSchema),
        style=form.style,
        triggers=tuple(_encoded(form.triggers(constraint.tools_by_name()))),
        tail=form.tail.encode(),
        json_arguments=_encoded(keys.declared - keys.string_arguments),
    )


def _encoded(texts: Iterable[str]) -> frozenset[bytes]:
    return frozenset(text.encode(errors="replace") for text in texts)
