"""What a worker process does: prove that a constraint compiles, and validate finished answers."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from functools import lru_cache
from typing import Literal

from llguidance.gbnf_to_lark import is_lark_syntax

from thinkgate.grammar.backends.guidance import Guidance
from thinkgate.grammar.backends.time_limit import SLOW_SECONDS
from thinkgate.grammar.backends.xgrammar import XGrammar
from thinkgate.grammar.constraints import Constraint, ConstraintError, Ebnf, GrammarSettings, JsonSchema
from thinkgate.grammar.frontend.lowering import as_lark, lower
from thinkgate.grammar.ir.emit import NotExpressible, to_ebnf, to_lark
from thinkgate.grammar.json_schema.findings import Findings, SchemaError
from thinkgate.grammar.matcher import MatcherError
from thinkgate.grammar.validation.answers import answer_validator
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.protocol import Compiled, Report

_MAX_VALIDATORS = 256


class Jobs:
    def __init__(self, tokenizer_info: TokenizerInfo, settings: GrammarSettings) -> None:
        self._tokenizer_info, self._settings = tokenizer_info, settings
        self._guidance, self.xgrammar = Guidance(tokenizer_info), XGrammar(tokenizer_info)
        self._validator = lru_cache(_MAX_VALIDATORS)(
            lambda constraint: answer_validator(constraint, tokenizer_info)
        )

    def warm(self) -> None:
        """Fill the tables that most schemas need, so that every worker starts with them."""
        properties = {name: {"format": name} for name in ("date", "date-time", "email", "uri", "uuid")}
        properties["text"] = {"pattern": r"^\d\w\s.$"}
        sample = JsonSchema(json.dumps({"type": "object", "properties": properties}))
        self.compile(sample)
        self.check(sample, b"{}")

    def compile(self, constraint: Constraint) -> Compiled:
        return self._compile(constraint)[0]

    def report(self, schema: JsonSchema) -> Report:
        start = time.perf_counter()
        try:
            compiled, findings = self._compile(schema)
        except ConstraintError as error:
            refused = (error.finding,) if isinstance(error, SchemaError) else ()
            return Report(time.perf_counter() - start, error=str(error), refused=refused)
        return Report(time.perf_counter() - start, compiled.backend, findings)

    def check(self, constraint: Constraint, answer: bytes) -> str | None:
        try:
            return self._validator(constraint)(answer.decode())
        except UnicodeDecodeError as error:
            return f"it is not UTF-8 at byte {error.start}"
        except RecursionError:
            return "it is nested too deeply to be validated"

    def _compile(self, constraint: Constraint) -> tuple[Compiled, Findings]:
        if isinstance(constraint, Ebnf):
            return self._grammar(constraint.text), Findings()
        lowered = lower(constraint, self._tokenizer_info, self._settings.any_whitespace)
        backend: Literal["guidance", "xgrammar"] = "guidance"
        if self._settings.backend == "xgrammar":
            with suppress(NotExpressible):
                source = self._fast_xgrammar(to_ebnf(lowered.start))
                backend = "xgrammar"
        if backend == "guidance":
            source = to_lark(lowered.start)
            self._guidance.load(source)
        return Compiled(backend, source, lowered.checked_afterwards, lowered.has_open_keys), lowered.findings

    def _grammar(self, text: str) -> Compiled:
        """GBNF has no lexer, and llguidance's would change what some grammars mean."""
        if self._settings.backend != "guidance" and not is_lark_syntax(text):
            with suppress(NotExpressible):
                return Compiled("xgrammar", self._fast_xgrammar(text))
        source = as_lark(text) + '\n%llguidance {"no_forcing": true}\n'
        self._guidance.load(source)
        return Compiled("guidance", source)

    def _fast_xgrammar(self, ebnf: str) -> str:
        masks = self.xgrammar.compile(ebnf)
        try:
            if masks.slowest_mask() > SLOW_SECONDS:
                raise NotExpressible
        except MatcherError as error:
            raise ConstraintError(str(error)) from error
        return masks.serialize()
