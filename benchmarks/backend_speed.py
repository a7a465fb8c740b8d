"""What a constraint costs under MTP, and what the Transformers backend costs against a native model.

    python -m benchmarks.backend_speed MODEL --reasoning-parser qwen3 [more flags for the server]

MODEL is a Qwen3 or the like with an MTP head. Every reply reasons up to a set budget, so the prompt must make
the model think for at least that long; the mean length that is printed shows whether it did.
"""

import argparse
import asyncio

from benchmarks.model_server import serving
from thinkgate.server.bench.load import Target, sweep
from thinkgate.server.bench.workload import Workload

SCHEMA = Workload().schema
TAG = {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": SCHEMA}}
CONSTRAINTS = {
    "no constraint": (None, {}),
    "JSON schema": (SCHEMA, {}),
    "structural tag": (None, {"response_format": TAG}),
}


def measure(url, arguments, budget, constraint="no constraint"):
    schema, extra = CONSTRAINTS[constraint]
    extra = extra | {"thinking_token_budget": budget, "top_k": 20, "top_p": 0.95}
    workload = Workload((arguments.prompt,), schema, max_tokens=budget + 64, extra_body=extra)
    result = asyncio.run(sweep(Target(url, None, None, 3600), workload, [arguments.clients], 1, constraint))
    (level,) = result.levels
    if level.errors:
        raise SystemExit(f"{level.errors} requests failed, the first with {level.first_error}")
    return level


def compare_constraints(arguments, flags):
    with serving(arguments.model, *flags, speculative={"method": "mtp", "num_speculative_tokens": 3}) as url:
        for budget in arguments.budgets:
            levels = {name: measure(url, arguments, budget, name) for name in CONSTRAINTS}
            for name, level in levels.items():
                cost = level.tpot_p50_ms / levels["no constraint"].tpot_p50_ms - 1
                length = level.tokens_per_s / level.requests_per_s
                print(
                    f"MTP, {length:.0f} tokens a reply, {name}: {level.tpot_p50_ms:.2f} ms a token ({cost:+.1%})"
                )


def compare_backends(arguments, flags):
    speeds = {}
    for implementation in ("thinkgate", "transformers"):
        with serving(arguments.model, *flags, "--model-impl", implementation) as url:
            speeds[implementation] = speed = measure(url, arguments, arguments.budgets[0]).tokens_per_s
        print(f"--model-impl {implementation}: {speed:.0f} tokens/s ({speed / speeds['thinkgate']:.0%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--budgets", type=int, nargs="+", default=[2000, 16000], help="tokens of reasoning")
    parser.add_argument("--prompt", default="Create a hero. [endless]")
    arguments, flags = parser.parse_known_args()
    compare_constraints(arguments, flags)
    compare_backends(arguments, flags)


if __name__ == "__main__":
    main()
