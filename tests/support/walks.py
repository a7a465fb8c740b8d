"""Drives matchers without a model, and validates what they let through without the project's validator."""

import json
from fractions import Fraction

import jsonschema
import numpy as np
import referencing

from thinkgate.grammar.backends.guidance import Guidance
from thinkgate.grammar.backends.time_limit import MaskTimer
from thinkgate.grammar.backends.unique_keys import KeyTokens, UniqueKeys
from thinkgate.grammar.constraints import GrammarSettings, JsonSchema
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.jobs import Jobs


class LocalCompiler:
    """Compiles in this process, which spares a test the workers' start and shows it every exception."""

    def __init__(self, vocabulary, settings=None):
        self.vocabulary, tokenizer_info = vocabulary, TokenizerInfo.of(vocabulary)
        self.jobs = Jobs(tokenizer_info, settings or GrammarSettings())
        self.guidance = Guidance(tokenizer_info, vocabulary.encode)
        self._keys = KeyTokens(tokenizer_info.pieces)

    def grammar(self, constraint, slow=False, cached=False):
        """A dict or a bool is taken as a schema. `cached` starts the cache of masks at once."""
        constraint = JsonSchema(json.dumps(constraint)) if isinstance(constraint, dict | bool) else constraint
        grammar = _Grammar(self, constraint, self.jobs.compile(constraint), slow)
        if cached and grammar._masks.cache:
            grammar._masks.cache.cold_masks = 0
        return grammar


class _Grammar:
    def __init__(self, compiler, constraint, compiled, slow):
        self._compiler, self._constraint, self._compiled = compiler, constraint, compiled
        self.backend, self.checked_afterwards = compiled.backend, compiled.checked_afterwards
        self._masks = (compiler.guidance if self.backend == "guidance" else compiler.jobs.xgrammar).load(
            compiled.source, slow, compiled.rules
        )

    def matcher(self):
        matcher = self._masks.matcher()
        return (
            UniqueKeys(matcher, self._compiler._keys, keys, MaskTimer())
            if (keys := self._compiled.keys)
            else matcher
        )

    def violation(self, text):
        return self._compiler.jobs.check(self._constraint, text if isinstance(text, bytes) else text.encode())

    def takes(self, text):
        return takes(self.matcher(), self._compiler.vocabulary, text)


def new_row(vocabulary):
    return np.zeros((len(vocabulary) + 31) // 32, np.int32)


def allows(row, token):
    return bool(int(row[token >> 5]) >> (token & 31) & 1)


def takes(matcher, vocabulary, text):
    """Whether `text` is a whole answer. The masks must say what `accept` says."""
    row = new_row(vocabulary)
    for token in [*vocabulary.encode(text), vocabulary.end_of_turn[-1]]:
        matcher.fill_mask(row)
        accepted = matcher.accept(token)
        assert accepted == allows(row, token), (text, vocabulary.pieces[token])
        if not accepted:
            return False
    return True


class Walker:
    """Writes random answers: mostly byte by byte, and ever keener to close what is open."""

    def __init__(self, vocabulary, rng):
        self._vocabulary, self._chance, self._row = vocabulary, rng, new_row(vocabulary)
        singles = [token for token, piece in enumerate(vocabulary.pieces) if len(piece) == 1]
        self._singles = np.array(singles)
        self._terminators = [token for token in singles if vocabulary.pieces[token] in b'"]},@.>']

    def walk(self, matcher, max_tokens=600):
        """The answer's bytes, or None if it did not end."""
        answer = b""
        for step in range(max_tokens):
            matcher.fill_mask(self._row)
            assert self._row.any(), f"the mask is empty after {answer!r}"
            token = self.pick(self._row, eagerness=min(0.15 + step / 300, 0.8))
            assert matcher.accept(token), f"{self._vocabulary.pieces[token]!r} is refused after {answer!r}"
            matcher.commit()
            if token in self._vocabulary.end_of_turn:
                return answer
            answer += self._vocabulary.pieces[token]
        return None

    def pick(self, row, eagerness):
        rng = self._chance
        if rng.random() < eagerness:
            terminators = [
                token for token in (*self._vocabulary.end_of_turn, *self._terminators) if allows(row, token)
            ]
            firm = [token for token in terminators if self._vocabulary.pieces[token] not in b",@.>"]
            if terminators:
                return rng.choice(firm if firm and rng.random() < 0.8 else terminators)
        singles = self._singles[(row[self._singles >> 5] >> (self._singles & 31)) & 1 == 1]
        if len(singles) and rng.random() < 0.85:
            return int(rng.choice(singles))
        word = int(rng.choice(np.flatnonzero(row)))
        return rng.choice([token for token in range(word * 32, word * 32 + 32) if allows(row, token)])


def strict_parse(answer):
    def unique(pairs):
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return dict(pairs)

    value = json.loads(answer.decode(), object_pairs_hook=unique)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def oracle(schema):
    """Stock jsonschema, but for `multipleOf`, where it divides doubles and finds 0.07 no multiple of 0.01."""

    def multiple_of(validator, step, value, schema):
        if not validator.is_type(value, "number"):
            return
        # Past 2**53 a double has no decimal of its own, and stock jsonschema too goes by its exact value.
        if Fraction(str(value) if abs(value) < 2**53 else value) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")

    stock = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return jsonschema.validators.extend(stock, {"multipleOf": multiple_of})(
        schema, registry=referencing.Registry()
    )
