"""Loads Lark into llguidance, with limits on its work and a stack that is deep enough."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_SHALLOW_CHARACTERS = 8_000
"""A shorter grammar has too few rules to overflow an ordinary stack."""
_STACK_BYTES = 256 << 20
"""Address space. Only what is touched takes memory."""
_stack_size_lock = threading.Lock()


def new_matcher(tokenizer: LLTokenizer, lark: str, initial_lexer_fuel: int = 100_000_000) -> LLMatcher:
    """A grammar that does not compile gives a matcher in its error state. The work is done without the GIL."""
    # Room for the largest schemas that are served. One mask still ends within a fraction of a second.
    limits = LLParserLimits(
        max_items_in_row=100_000,
        initial_lexer_fuel=initial_lexer_fuel,
        step_lexer_fuel=2_000_000,
        step_max_items=2_000_000,
        max_lexer_states=100_000,
        max_grammar_size=5_000_000,
        precompute_large_lexemes=False,
        verbose_errors=False,
    )
    load = partial(LLMatcher, tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    if len(lark) < _SHALLOW_CHARACTERS:
        return load()
    with ThreadPoolExecutor(1, "grammar-load") as executor:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                loaded = executor.submit(load)
            finally:
                threading.stack_size(usual)
        return loaded.result()
