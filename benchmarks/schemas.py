"""Coverage, correctness and speed on real schemas, beside each library's own JSON Schema support.

python -m benchmarks.schemas DATA --tokenizer MODEL [--subjects thinkgate tools llguidance xgrammar]

DATA has a JSON object a line (plain or .xz) with `name`, `schema` and `tests`, each with `data` and `valid`:
the form of MaskBench in guidance-ai/jsonschemabench. Masks are timed on each schema's first valid instance.
"""

import argparse
import json
import lzma
import multiprocessing
import signal
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tests.support.walks import new_row
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.grammar.backends.guidance import Guidance
from thinkgate.grammar.backends.xgrammar import XGrammar
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import (
    ConstraintError,
    GrammarSettings,
    JsonSchema,
    StructuralTag,
    Tool,
    ToolUse,
)
from thinkgate.grammar.json_schema.document import Document
from thinkgate.grammar.json_schema.normal_form import Array, Object, admits
from thinkgate.grammar.json_schema.normaliser import Normaliser
from thinkgate.grammar.matcher import MatcherError
from thinkgate.grammar.vocabulary import TokenizerInfo

LIBRARY_SECONDS = 5
"""Processor time after which a library alone has failed on a schema."""
TIMED_TOKENS = 150


@dataclass
class Outcome:
    counts: Counter = field(default_factory=Counter)
    ready: list = field(default_factory=list)
    masks: list = field(default_factory=list)
    notes: list = field(default_factory=list)


def read_entries(path, limit=None):
    with (lzma.open if path.endswith(".xz") else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines][:limit]


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def arranged(value, wanted, normaliser, extras):
    """`value` with its keys in the schema's order, and without `extras` only those that it declares."""
    kind = Object if isinstance(value, dict) else Array if isinstance(value, list) else ()
    variants = [variant for variant in normaliser.variants(wanted) if isinstance(variant, kind)]
    if not variants:
        return value
    if kind is Array:
        return [
            arranged(item, variants[0].item(index), normaliser, extras) for index, item in enumerate(value)
        ]

    def fit(variant):
        def fits(key):
            options = normaliser.variants(variant.value(key))
            return any(
                isinstance(value[key], dict | list) or admits(option, value[key]) for option in options
            )

        return set(variant.required) <= set(value) and all(map(fits, value)), len(
            set(variant.declared()) & set(value)
        )

    variant = max(variants, key=fit)
    others = [
        key
        for key in value
        if extras or not variant.declared() or any(p.matches(key) for p in variant.patterns())
    ]
    keys = [key for key in dict.fromkeys([*variant.declared(), *variant.required, *others]) if key in value]
    return {key: arranged(value[key], variant.value(key), normaliser, extras) for key in keys}


def fate(grammar, vocabulary, schema, value):
    """How the masks take an instance: `as is`, `key order`, `extra keys` or `refused`."""

    def takes(value):
        return all(
            map(grammar.matcher().accept, [*vocabulary.encode(dump(value)), vocabulary.end_of_turn[0]])
        )

    if takes(value):
        return "as is"
    document = Document(json.loads(schema))
    for name, extras in (("key order", True), ("extra keys", False)):
        if takes(arranged(value, (document.root,), Normaliser(document), extras)):
            return name
    return "refused"


def time_masks(grammar, vocabulary, value):
    matcher, row, seconds = grammar.matcher(), new_row(vocabulary), []
    for token in vocabulary.encode(dump(value))[:TIMED_TOKENS]:
        start = time.thread_time()
        matcher.fill_mask(row)
        seconds.append(time.thread_time() - start)
        if not matcher.accept(token):
            break
        matcher.commit()
    return seconds


def measure(entry, compile_schema, vocabulary, validates):
    outcome, schema, start = Outcome(), json.dumps(entry["schema"]), time.perf_counter()
    try:
        grammar = compile_schema(schema)
        outcome.ready.append(time.perf_counter() - start)
        for test in [test for test in entry["tests"] if test["valid"]][:1]:
            outcome.masks = time_masks(grammar, vocabulary, test["data"])
        for test in entry["tests"]:
            result, text = fate(grammar, vocabulary, schema, test["data"]), dump(test["data"])
            violation = grammar.check(text.encode()).result() if validates else None
            if test["valid"]:
                result = "refused" if violation else result
                outcome.counts.update(["valid", result])
                outcome.notes += [f"valid refused: {violation or text[:300]}"] * (result == "refused")
                outcome.notes += [f"key order: {text[:300]}"] * (result == "key order")
            else:
                accepted = result in ("as is", "key order") and not violation
                outcome.counts.update(["invalid"] + ["invalid accepted"] * accepted)
                outcome.notes += [f"invalid accepted: {text[:300]}"] * accepted
    except (ConstraintError, MatcherError) as error:
        return Outcome(notes=[str(error)])
    outcome.counts.update(
        served=1, held=int(validates and grammar.checked_afterwards), slow=int(validates and grammar.slow)
    )
    return outcome


class AsArguments:
    """A schema as a strict tool's parameters, in the `mistral` format, behind the interface of an answer's grammar.

    Arguments are an object, so any other schema is a structural tag that allows the same orders of keys.
    """

    def __init__(self, compiler, vocabulary, text):
        schema = json.loads(text)
        is_object = isinstance(schema, dict) and schema.get("type") == "object"
        content = {"type": "json_schema", "json_schema": schema, "any_order": True}
        tag = StructuralTag(json.dumps({"type": "structural_tag", "format": content}))
        use = ToolUse("mistral", (Tool("f", text),), "required", parallel=False)
        self._grammar = compiler.compile(use if is_object else tag).result()
        self._checker = self._grammar if is_object else compiler.compile(JsonSchema(text)).result()
        self._header = "[TOOL_CALLS]f[ARGS]" * is_object
        self._tokens, self.checked_afterwards = (
            vocabulary.encode(self._header),
            self._grammar.checked_afterwards,
        )

    @property
    def slow(self):
        return self._grammar.slow

    def matcher(self):
        matcher = self._grammar.matcher()
        assert all(map(matcher.accept, self._tokens))
        return matcher

    def check(self, answer):
        return self._checker.check(self._header.encode() + answer)


def tools(entries, vocabulary):
    with closing(Compiler(vocabulary, GrammarSettings())) as compiler:
        compiler.warm()
        for entry in entries:
            yield measure(entry, partial(AsArguments, compiler, vocabulary), vocabulary, True)


def thinkgate(entries, vocabulary):
    compiler = Compiler(vocabulary, GrammarSettings())
    compiler.warm()
    for entry in entries:
        yield measure(entry, lambda text: compiler.compile(JsonSchema(text)).result(), vocabulary, True)
    compiler.close()


def alone(entries, vocabulary, compile_schema):
    """In a child process, which a new one replaces when the library hangs or crashes."""

    def work(pipe, first):
        for entry in entries[first:]:
            signal.setitimer(signal.ITIMER_PROF, LIBRARY_SECONDS)
            pipe.send(measure(entry, compile_schema, vocabulary, False))

    done = 0
    while done < len(entries):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=work, args=(theirs, done), daemon=True).start()
        theirs.close()
        try:
            while done < len(entries):
                yield ours.recv()
                done += 1
        except EOFError:
            yield Outcome(notes=["timed out or crashed"])
            done += 1


def llguidance(entries, vocabulary):
    library = Guidance(TokenizerInfo.of(vocabulary))
    return alone(
        entries,
        vocabulary,
        lambda text: library.load(f'%llguidance {{"no_forcing": true}}\nstart: %json {text}'),
    )


def xgrammar(entries, vocabulary):
    import xgrammar

    library = XGrammar(TokenizerInfo.of(vocabulary))

    def compile_schema(text):
        try:
            return library.compile(str(xgrammar.Grammar.from_json_schema(text, strict_mode=True)))
        except (RuntimeError, ValueError) as error:
            raise ConstraintError(str(error)) from error

    return alone(entries, vocabulary, compile_schema)


def report(name, total, schemas):
    counts, valid = total.counts, max(total.counts["valid"], 1)
    ready, masks = np.percentile(total.ready, [50, 99]) * 1e3, np.percentile(total.masks, [50, 99]) * 1e6
    print(f"{name}: served {counts['served']} of {schemas}, {counts['held']} checked afterwards")
    print(f"  masks moved off the engine's thread: {counts['slow']}")
    print(f"  invalid accepted: {counts['invalid accepted']} of {counts['invalid']}")
    shares = (
        f"{kind} {counts[kind]} ({counts[kind] / valid:.1%})"
        for kind in ("refused", "key order", "extra keys")
    )
    print(f"  of {valid} valid: {', '.join(shares)}")
    print(f"  ready, wall clock: median {ready[0]:.1f} ms, 99th percentile {ready[1]:.0f} ms")
    print(f"  mask, processor time: median {masks[0]:.0f} us, 99th percentile {masks[1]:.0f} us", flush=True)


def main():
    subjects = {subject.__name__: subject for subject in (thinkgate, tools, llguidance, xgrammar)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--subjects", nargs="+", choices=subjects, default=list(subjects))
    parser.add_argument("--limit", type=int)
    parser.add_argument("--verbose", action="store_true", help="print each refusal and each wrong result")
    args = parser.parse_args()
    entries = read_entries(args.data, args.limit)
    vocabulary = Checkpoint.find(args.tokenizer, weights=False).vocabulary()
    for name in args.subjects:
        total = Outcome()
        for outcome, entry in zip(subjects[name](entries, vocabulary), entries, strict=True):
            total.counts.update(outcome.counts)
            total.ready += outcome.ready
            total.masks += outcome.masks
            for note in outcome.notes * args.verbose:
                print(f"{entry['name']}: {note}", flush=True)
        report(name, total, len(entries))


if __name__ == "__main__":
    main()
