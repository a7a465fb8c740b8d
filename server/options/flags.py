"""The flags of `thinkgate serve`. Where vLLM has a flag for the same thing, ours has its name."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, get_args

from thinkgate.engine.config import EngineConfig, Quantization
from thinkgate.engine.spec_decode.methods import METHODS
from thinkgate.grammar.constraints import GrammarSettings
from thinkgate.server.options import vllm_flags
from thinkgate.server.options.parser import MergeJson, Parser, json_or_pairs, names, number, whole
from thinkgate.server.options.words import normalize_flags
from thinkgate.server.settings import ImageSettings, Limits, Settings

DESCRIPTION = (
    "Serve a model over OpenAI's API. Flags may be written with underscores, and a JSON flag's keys one by "
    "one, as in --speculative-config.method ngram. Other flags of `vllm serve` are ignored with a warning, "
    "or refused if they would change the replies."
)

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_JSON: dict[str, Any] = {"action": MergeJson, "metavar": "JSON"}
_COUNT: dict[str, Any] = {"type": whole(1), "metavar": "N"}
_COUNT_OR_ZERO: dict[str, Any] = {"type": whole(0), "metavar": "N"}
_ABOVE_ZERO = number(lambda value: value > 0, "above 0")
_SECONDS: dict[str, Any] = {"type": _ABOVE_ZERO, "metavar": "SECONDS"}
_NOT_IN_REPLIES = (
    "model_tag",
    "model",
    "config",
    "revision",
    "download_dir",
    "served_model_name",
    "tool_stream",
)
_MOST_PIXELS = 178_000_000  # Pillow opens no larger image.
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def parse_serve(words: Sequence[str]) -> argparse.Namespace:
    """Parse what follows `thinkgate serve`."""
    parser = Parser(prog="thinkgate serve", description=DESCRIPTION)
    add_flags(parser)
    return parser.parse_args(normalize_flags(words))


def add_flags(parser: argparse.ArgumentParser, serving: bool = True) -> None:
    """A command that is not `serving` opens no port, and has no flags for one."""
    sections = {
        "model": _model,
        "reasoning, tools and schemas": _replies,
        "images": _images,
        "speculation": _speculation,
        "engine": _engine,
        "network and access": _network,
        "limits": _limits,
        "supervision and logs": _supervision,
    }
    for title, section in sections.items():
        if serving or section is not _network:
            section(partial(_add, parser.add_argument_group(title)))
    vllm_flags.add_flags(parser)
    # By model name, hub commits that win over any revision. Replicas are given them, so that all load the same.
    parser.set_defaults(commits={})


@cache
def reply_defaults() -> dict[str, Any]:
    """The flags that change a whole reply from a given checkpoint, by their `dest`, with their defaults."""
    parser = argparse.ArgumentParser()
    for section in (_model, _replies):
        section(partial(_add, parser))
    defaults = vars(parser.parse_args([])) | {
        "dtype": EngineConfig.dtype,
        "quantization": None,
        "kv_cache_dtype": "auto",
        "mm_processor_kwargs": None,
    }
    return {name: value for name, value in defaults.items() if name not in _NOT_IN_REPLIES}


def _add(group: Any, aliases: str, text: str, **options: Any) -> None:
    shown = "" if options.get("default") in (None, False) else " (default: %(default)s)"
    group.add_argument(*aliases.split(), help=text + shown, **options)


def _model(add: Any) -> None:
    add("model_tag", "a Hugging Face name or a folder", nargs="?", metavar="MODEL")
    add("--model", "the same, as a flag")
    add("--config", "a YAML file of flags; the command line wins", metavar="FILE")
    add("--revision", "the hub branch, tag or commit")
    add("--download-dir", "where hub models are kept, in place of the Hugging Face cache", metavar="FOLDER")
    add("--hf-overrides", "fields that replace those of the model's config.json", **_JSON)
    add("--rope-scaling", "short for rope_scaling in --hf-overrides", **_JSON)
    add("--rope-theta", "short for rope_theta in --hf-overrides", type=_ABOVE_ZERO, metavar="THETA")
    add("--served-model-name", "what requests call it", nargs="+", action="extend", metavar="NAME")
    add("--chat-template", "a Jinja file, or the template itself", metavar="FILE")
    add("--default-chat-template-kwargs", "template variables that a request may override", **_JSON)
    add(
        "--generation-config",
        "where sampling defaults come from: auto (the model), none or vllm (neutral), or a folder",
        default="auto",
        metavar="SOURCE",
    )
    add("--seed", "fixes the series of seeds for requests that send none", type=int)
    add("--override-generation-config", "sampling defaults that win over those", **_JSON)


def _replies(add: Any) -> None:
    add(
        "--reasoning-parser",
        "the reasoning format, or none; read from the template if absent",
        metavar="NAME",
    )
    add("--reasoning-config", "your own reasoning_start_str and reasoning_end_str", **_JSON)
    add(
        "--reasoning-field",
        "the field that returns reasoning",
        choices=("reasoning", "reasoning_content", "both"),
        default="reasoning",
    )
    add(
        "--answer-reserve",
        "tokens that reasoning leaves for a constrained answer; 0 is off",
        **_COUNT_OR_ZERO,
    )
    add(
        "--reasoning-budget-message",
        "what closes a thought that the server ends; empty for the end marker alone",
        metavar="TEXT",
    )
    add("--tool-call-parser", "the format of tool calls; read from the template if absent", metavar="NAME")
    add("--tool-stream", "stream a tool call's arguments as they come", default=False, **_SWITCH)
    add(
        "--allow-control-tokens",
        "let users' and tools' messages contain control tokens",
        default=False,
        **_SWITCH,
    )
    add("--structured-outputs-config", "backend, reasoning_parser, disable_any_whitespace", **_JSON)
    add(
        "--show-schema",
        "show the model its schema, choices or regex",
        default=Settings.show_schema,
        **_SWITCH,
    )
    add("--second-thoughts", "think again when the mask overrules a value", default=True, **_SWITCH)
    add("--thinking-token-budget", "for a request that sets no budget and no effort", **_COUNT_OR_ZERO)
    add("--thinking-early-exit", "stop thinking once trial answers are settled", default=False, **_SWITCH)
    add("--stop-loops", "end an answer that repeats without end", default=EngineConfig.stop_loops, **_SWITCH)
    add(
        "--max-redraws",
        "redraws and second thoughts for one answer",
        default=EngineConfig.max_redraws,
        **_COUNT_OR_ZERO,
    )


def _images(add: Any) -> None:
    add("--language-model-only", "leave the vision tower unloaded", default=False, **_SWITCH)
    add(
        "--mm-processor-kwargs",
        "how images are scaled: max_pixels, min_pixels, size, do_image_splitting",
        **_JSON,
    )
    add(
        "--limit-mm-per-prompt",
        f'the most images in a request (default: {{"image": {ImageSettings.max_count}}})',
        type=json_or_pairs,
        **_JSON,
    )
    add(
        "--max-image-pixels",
        "of one image as it is sent",
        default=ImageSettings.max_pixels,
        type=whole(1, _MOST_PIXELS),
        metavar="N",
    )
    add(
        "--allowed-media-domains",
        "hosts from which images may be fetched",
        type=names,
        nargs="*",
        action="extend",
        metavar="HOST",
    )
    add("--allowed-local-media-path", "a folder whose images file:// URLs may name", metavar="FOLDER")


def _speculation(add: Any) -> None:
    add("--speculative-config -sc", "method, model, num_speculative_tokens and more", **_JSON)
    add(
        "--draft --spec-model --speculative-model",
        "a draft model or head, self for a 4-bit copy of the model, or none for no speculation",
        metavar="MODEL",
    )
    add("--spec-method", ", ".join(METHODS), metavar="METHOD")
    add("--spec-tokens --num-speculative-tokens", "the maximum number of draft tokens in a step", **_COUNT)


def _engine(add: Any) -> None:
    add("--device", "auto, cpu, cuda or cuda:N", default=EngineConfig.device)
    add(
        "--dtype",
        "of weights and activations",
        type=lambda text: _DTYPE_ALIASES.get(text, text),
        choices=("auto", "float32", "bfloat16", "float16"),
        default=EngineConfig.dtype,
    )
    add(
        "--quantization -q",
        "round the model's weights as they are loaded",
        metavar="|".join(get_args(Quantization)),
    )
    add(
        "--kv-cache-dtype",
        "fp8 keeps keys and values in 8 bits; auto is --dtype",
        default=EngineConfig.kv_cache_dtype,
        metavar="auto|fp8",
    )
    add(
        "--model-impl",
        "a native model, or the Transformers backend",
        type=lambda text: "thinkgate" if text == "vllm" else text,
        choices=("auto", "thinkgate", "transformers"),
        default=EngineConfig.model_impl,
    )
    add("--max-model-len", "tokens of prompt plus reply; auto is the model's", type=_length, metavar="N")
    add("--max-num-seqs", "sequences in a step", default=EngineConfig.max_num_seqs, **_COUNT)
    add(
        "--max-num-batched-tokens",
        "tokens in a step, not counting drafts",
        default=EngineConfig.max_num_batched_tokens,
        **_COUNT,
    )
    add(
        "--gpu-memory-utilization --device-memory-utilization",
        "the share of GPU memory to use",
        type=number(lambda value: 0 < value <= 1, "above 0 and at most 1"),
        default=EngineConfig.gpu_memory_utilization,
        metavar="SHARE",
    )
    add("--kv-cache-memory-bytes", "the KV cache's size, such as 8G, in place of that share", **_COUNT)
    add("--block-size", "tokens in a KV block", type=int, choices=(8, 16, 32, 64, 128, 256), default=16)
    add("--enable-prefix-caching", "reuse the KV of a shared prefix", default=True, **_SWITCH)
    add("--enable-prompt-tokens-details", "tell clients how many tokens were cached", default=True, **_SWITCH)
    add("--enforce-eager", "use no CUDA graphs", default=False, **_SWITCH)
    add("--autotune", "time the GPU kernels at start-up and use the fastest", default=True, **_SWITCH)
    add("--async-scheduling", "overlap host work with the device's", default=True, **_SWITCH)
    add("--tensor-parallel-size -tp", "tensor-parallel ranks", default=1, **_COUNT)


def _length(text: str) -> int | None:
    return None if text in ("auto", "-1") else whole(2)(text)


def _network(add: Any) -> None:
    add("--host", "the address to listen on", default="127.0.0.1")
    add("--port", "0 takes a free one", type=whole(0, 65535), default=8000)
    add("--api-key", "require this key; or set THINKGATE_API_KEY", nargs="+", action="extend", metavar="KEY")
    add("--allowed-origins", "web origins that may call the API", type=names, action="extend", metavar="LIST")


def _limits(add: Any) -> None:
    add("--max-body-bytes", "of a request", default=Limits.max_body_bytes, **_COUNT)
    add("--max-json-depth", "of a request", default=Limits.max_json_depth, type=whole(8, 800), metavar="N")
    add("--max-json-values", "of a request", default=Limits.max_json_values, **_COUNT)
    add("--max-n", "choices in a request", default=Limits.max_n, **_COUNT)
    add("--max-logprobs", "alternatives for each token", default=Limits.max_logprobs, **_COUNT_OR_ZERO)
    add(
        "--max-queued-requests",
        "sequences that may wait beyond --max-num-seqs",
        default=Limits.max_queued_requests,
        **_COUNT_OR_ZERO,
    )
    add("--max-num-queued-reqs", "vLLM's form of that limit, which counts running sequences too", **_COUNT)
    add("--max-stream-backlog", "tokens kept for a slow reader", default=Limits.max_stream_backlog, **_COUNT)
    add(
        "--client-timeout",
        "how long headers, an upload or a write may take",
        default=Limits.client_timeout,
        **_SECONDS,
    )
    add(
        "--grammar-compile-timeout", "for one constraint", default=GrammarSettings.compile_seconds, **_SECONDS
    )
    add("--grammar-cache-bytes", "for compiled constraints", default=GrammarSettings.cache_bytes, **_COUNT)


def _supervision(add: Any) -> None:
    add(
        "--stall-timeout",
        "this long with no progress restarts the engine",
        default=EngineConfig.stall_seconds,
        **_SECONDS,
    )
    add(
        "--max-restarts", "failures in a row before exit", default=EngineConfig.max_restarts, **_COUNT_OR_ZERO
    )
    add(
        "--shutdown-timeout",
        "how long SIGTERM waits for open requests",
        type=number(lambda value: value >= 0, "of at least 0"),
        default=30.0,
        metavar="SECONDS",
    )
    add(
        "--log-level --uvicorn-log-level",
        "the least severe lines to show",
        type=str.lower,
        choices=("debug", "info", "warning", "error", "critical"),
        default="info",
    )
    add("--disable-log-requests --disable-uvicorn-access-log", "log no line for a request", **_SWITCH)
