"""Lets a vLLM command carry over. Flags with no effect get one warning, and all that cannot work one error.

Neither quotes a flag's value, which may be a secret.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable
from typing import Any, get_args

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.checkpoint.quantization import quantization_config
from thinkgate.engine.config import Quantization, StartupError
from thinkgate.server.inputs.templates import BUILT_IN
from thinkgate.server.options import vllm_flag_table as table
from thinkgate.server.options.json_flags import KV_CACHE_DTYPES, SPECULATIVE_TUNING

logger = logging.getLogger(__name__)

_REFUSALS = {f"--{flag.partition('|')[0]}": row for row in table.REFUSED for flag in row.flags.split()}


class _Record(argparse.Action):
    """Keeps the flag's value in `vllm_flags`, under its long name. The `--no-` form takes it out again."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        flag = self.option_strings[0]
        given = {name: value for name, value in namespace.vllm_flags.items() if name != flag}
        if not str(option_string).startswith("--no-"):
            given[flag] = values
        elif flag in table.ALWAYS_ON:
            given[str(option_string)] = values
        namespace.vllm_flags = given


def add_flags(parser: argparse.ArgumentParser) -> None:
    ignored = (
        (table.IGNORED_SWITCHES, 0),
        (table.IGNORED_WITH_A_VALUE, "?"),
        (table.IGNORED_WITH_A_LIST, "*"),
    )
    rows: list[tuple[str, Any]] = [*ignored, *((row.flags, row.nargs) for row in table.REFUSED)]
    for flags, nargs in rows:
        for name, *short in (flag.split("|") for flag in flags.split()):
            aliases = (f"--{name}", *short, f"--no-{name}")
            parser.add_argument(
                *aliases, action=_Record, nargs=nargs, dest="vllm_flags", help=argparse.SUPPRESS
            )
    parser.set_defaults(vllm_flags={})


def review(args: argparse.Namespace, checkpoint: Callable[[], Checkpoint]) -> None:
    """Warn or refuse. The checkpoint is looked for only if a flag may be describing it."""
    ignored, refused = [], []
    for flag, value in args.vllm_flags.items():
        if flag == "--tokenizer-mode" and value in BUILT_IN:
            continue
        row = _REFUSALS.get(flag)
        restated = {
            "--tokenizer": args.model_tag or args.model,
            "--tokenizer-revision": args.revision or "main",
        }
        if row and value not in (*row.harmless.split(), restated.get(flag, "")):
            refused.append(f"{flag} ({row.advice})")
        else:
            ignored.append(f"{flag} ({table.NOTES[flag]})" if flag in table.NOTES else flag)
    ignored += [
        f"--speculative-config.{key}" for key in args.speculative_config or () if key in SPECULATIVE_TUNING
    ]
    drafts = (args.speculative_config or {}).get("kv_cache_dtype")
    for flag, value in (
        ("--kv-cache-dtype", args.kv_cache_dtype),
        ("--speculative-config.kv_cache_dtype", drafts),
    ):
        if value and str(value) not in KV_CACHE_DTYPES:
            ignored.append(f"{flag} {value} (the types are auto and fp8)")
    if args.quantization not in (None, *get_args(Quantization)):
        # vLLM has several names for a format, one for each kernel.
        if quantization_config(checkpoint()):
            ignored.append("--quantization (the format is read from the checkpoint)")
        else:
            refused.append("--quantization (use int8 or int4; a quantized checkpoint needs no flag)")
    if refused:
        raise StartupError(
            f"These vLLM flags would change what is served, and are not supported: {'; '.join(refused)}."
        )
    if ignored:
        logger.warning("These vLLM flags have no effect here: %s.", ", ".join(ignored))
