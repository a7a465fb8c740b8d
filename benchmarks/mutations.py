"""Mutation testing of the engine's core: which one-line changes do the tests miss?

    python -m benchmarks.mutations [--sample 25] [--seed 0] [FILE ...]

Each mutant is compiled in memory and tested in a forked process, so no file is changed. A survivor is a missing
test, or a change that costs only speed. The mutants in NAMED always run, even with `--sample 0`, and must be killed.
"""

import argparse
import ast
import copy
import importlib.machinery
import os
import random
import signal
import sys
from pathlib import Path

import pytest

CORE, ENDINGS = "tests/engine/core", "tests/engine/spec_decode/test_endings.py"
BOUNDARY, SAMPLER = "tests/engine/spec_decode/test_boundary.py", "tests/engine/execution/test_sampler.py"
CACHE = "tests/engine/kv_cache"
TREES = "tests/engine/spec_decode/test_trees.py"
TESTS = {
    "engine/kv_cache/block_pool.py": [f"{CACHE}/test_block_pool.py", f"{CORE}/test_scheduler.py"],
    "engine/kv_cache/state_cache.py": [f"{CACHE}/test_state_cache.py"],
    "engine/kv_cache/windows.py": [f"{CACHE}/test_windows.py"],
    "engine/core/scheduler.py": [f"{CORE}/test_scheduler.py", f"{CORE}/test_request_manager.py", SAMPLER],
    "engine/core/engine_core.py": [CORE, SAMPLER, TREES],
    "engine/state/gates.py": [f"{CORE}/test_request_manager.py", TREES, ENDINGS],
    "engine/state/windows.py": [TREES, SAMPLER, f"{CORE}/test_scheduler.py"],
    "engine/spec_decode/trees.py": [TREES],
    "grammar/backends/unique_keys.py": [
        "tests/grammar/json_schema/test_key_order.py",
        "tests/grammar/test_backends.py",
    ],
    "grammar/gate.py": ["tests/grammar/test_gate.py", f"{CORE}/test_request_manager.py", ENDINGS, BOUNDARY],
    "engine/execution/sampler.py": [SAMPLER, ENDINGS],
}
NAMED = {
    "grammar/gate.py": {
        "the key of a cached mask lacks the whitespace that is left": (
            "(last.stage, last.held, 0 if last.stage is THINKING else last.left)",
            "(last.stage, last.held)",
        ),
    },
    "grammar/backends/unique_keys.py": {
        "a rollback keeps the scanner's state": ("del self._states[len(self._states) - count :]", "pass"),
    },
}
"""Faults that the swaps cannot make, each as a text and its replacement."""
SWAPS = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.And: ast.Or,
    ast.Or: ast.And,
}
CPU_SECONDS = 90


def mutate(node):
    """Changes `node` in place, and says whether it could."""
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        node.ops[0] = SWAPS[type(node.ops[0])]()
    elif isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in SWAPS:
        node.op = SWAPS[type(node.op)]()
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        node.value = ast.copy_location(ast.Constant(None), node)
    elif isinstance(node, ast.If):
        node.test = ast.copy_location(ast.Constant(False), node)
    else:
        return False
    return True


def survives(path, tree, tests):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    loader, get_code = importlib.machinery.SourceFileLoader, importlib.machinery.SourceFileLoader.get_code
    loader.get_code = lambda self, name: (
        compile(tree, self.path, "exec") if path.samefile(self.path) else get_code(self, name)
    )
    # A mutant may spin or hang. The clock is generous, so that a busy machine kills none.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    signal.alarm(5 * CPU_SECONDS)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    os._exit(pytest.main([*tests, "-x", "-p", "no:cacheprovider", "-p", "no:timeout", "-W", "ignore"]))


def named_survivors(name):
    path, count = Path(name), 0
    source = path.read_text()
    for fault, (text, replacement) in NAMED.get(name, {}).items():
        assert source.count(text) == 1, f"{name} no longer has {text!r} once; update NAMED."
        survived = survives(path, ast.parse(source.replace(text, replacement)), TESTS[name])
        print(f"{name}: {'SURVIVED' if survived else 'killed'}: {fault}", flush=True)
        count += survived
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", default=list(TESTS))
    parser.add_argument("--sample", type=int, default=25, help="mutants for each file")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for module in (
        "torch",
        "scipy.stats",
        "transformers.generation.logits_process",
        "transformers.modeling_utils",
    ):
        importlib.import_module(module)  # Once, for all mutants.
    survivors = 0
    for name in args.files:
        path = Path(name)
        tree = ast.parse(path.read_text())
        assert survives(path, tree, TESTS[name]), f"The tests of {name} fail as it is."
        survivors += named_survivors(name)
        sites = [index for index, node in enumerate(ast.walk(tree)) if mutate(copy.deepcopy(node))]
        sample, killed = random.Random(args.seed).sample(sites, min(args.sample, len(sites))), 0
        for index in sorted(sample):
            mutant = copy.deepcopy(tree)
            node = list(ast.walk(mutant))[index]
            before = ast.unparse(node).splitlines()[0]
            mutate(node)
            if survives(path, mutant, TESTS[name]):
                print(f"{name}:{node.lineno}: {before}  ->  {ast.unparse(node).splitlines()[0]}", flush=True)
            else:
                killed += 1
        print(f"{name}: {killed} of {len(sample)} killed, from {len(sites)} sites", flush=True)
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main())
