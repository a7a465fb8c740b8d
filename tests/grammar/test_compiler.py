"""The compiler with its real workers: isolation, the cache and the end of their lives."""

import json
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.tokenizer import build_vocabulary
from tests.support.walks import takes
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import ConstraintError, Ebnf, GrammarSettings, JsonSchema
from thinkgate.grammar.workers.pool import QUICK_SECONDS

VOCABULARY = build_vocabulary()
BACKTRACKS = "^(a|a|aa)+(?<!b)$"
NEAR_MISS = "a" * 80 + "!"


def schema(**keywords):
    return JsonSchema(json.dumps(keywords))


def endless(index):
    """Its values are tried against its pattern."""
    return schema(enum=[NEAR_MISS, index], pattern=BACKTRACKS)


@pytest.fixture(scope="module")
def compiler():
    with closing(Compiler(VOCABULARY, GrammarSettings(compile_seconds=3, cache_bytes=1 << 20))) as compiler:
        compiler.warm()
        yield compiler


def gone(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(running, processes))


def test_grammars_of_both_libraries_come_out_of_a_worker_whole(compiler):
    for constraint, backend in ((schema(const="ab"), "guidance"), (Ebnf('root ::= "\\"ab\\""'), "xgrammar")):
        grammar = compiler.compile(constraint).result()
        assert grammar.backend == backend and takes(grammar.matcher(), VOCABULARY, '"ab"')
        assert grammar.check(b'"ab"').result() is None


def test_a_cached_constraint_is_ready_at_once_and_so_is_its_refusal(compiler):
    good, bad = compiler.compile(schema(const=1)), compiler.compile(schema(enum=[]))
    assert "const" in good.result().check(b"2").result() and "`enum` at #" in str(bad.exception())
    assert compiler.compile(schema(const=1)).result(0) is good.result()
    assert compiler.compile(schema(enum=[])).exception(0) is bad.exception()


def test_the_cache_drops_the_least_recently_used_to_stay_within_its_bytes(compiler):
    kept, dropped = (compiler.compile(schema(const=name)).result() for name in ("kept", "dropped"))
    for index in range(12):
        assert compiler.compile(schema(const="kept")).result() is kept
        compiler.compile(schema(const=100 + index)).result()
    assert compiler.compile(schema(const="dropped")).result() is not dropped
    assert takes(dropped.matcher(), VOCABULARY, '"dropped"')


def test_endless_work_fails_at_the_deadline_and_ordinary_work_overtakes_it(compiler):
    result = compiler.compile(schema(pattern=BACKTRACKS)).result().check(json.dumps(NEAR_MISS).encode())
    stuck = [compiler.compile(endless(index)) for index in range(3)]
    compiler.compile(schema(const="ordinary")).result()
    assert not any(future.done() for future in stuck)
    assert all("took longer than 3 s" in str(future.exception()) for future in stuck)
    assert isinstance(stuck[0].exception(), ConstraintError) and "took longer" in result.result()


def busy_workers(compiler):
    """Waits for one that has moved to the slow pool."""
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(compiler.workers.pid).children()
            if found := [child for child in children if child.cpu_times().user > QUICK_SECONDS + 0.1]:
                return found
        time.sleep(0.02)
    return []


def test_a_compile_goes_on_while_one_caller_waits_and_is_killed_when_the_last_leaves():
    with closing(Compiler(VOCABULARY, GrammarSettings(compile_seconds=200))) as compiler:
        leaves, stays = (compiler.compile(schema(const="shared")) for _ in range(2))
        assert leaves.cancel() and stays.result()
        first, second = (compiler.compile(endless(0)) for _ in range(2))
        (worker,) = busy_workers(compiler)
        assert first.cancel() and worker.is_running() and not second.done()
        assert second.cancel() and gone([worker])
        assert not compiler.compile(endless(0)).done()


def test_stopped_workers_and_their_stopped_parent_are_replaced_at_the_deadline():
    with closing(Compiler(VOCABULARY, GrammarSettings(compile_seconds=1))) as compiler:
        compiler.warm()
        parent = psutil.Process(compiler.workers.pid)
        family = [*parent.children(), parent]
        for process in family:
            process.suspend()
        with pytest.raises(ConstraintError, match="took longer than 1 s"):
            compiler.compile(schema(const=1)).result(60)
        assert gone(family) and compiler.compile(schema(const=1)).result(60)


def test_xgrammar_is_loaded_only_for_a_grammar_that_needs_it():
    program = """
from tests.support.tokenizer import build_vocabulary
from thinkgate.grammar.compiler import *
from thinkgate.grammar.constraints import *
import psutil
compiler = Compiler(build_vocabulary(), GrammarSettings())
compiler.warm()
for constraint in (JsonSchema("true"), Ebnf('start: "a"'), Ebnf('root ::= "a"')):
    compiler.compile(constraint).result()
    for process in (psutil.Process(), psutil.Process(compiler.workers.pid)):
        print(any("xgrammar" in region.path for region in process.memory_maps()))
compiler.close()
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True
    )
    assert output.split() == ["False"] * 4 + ["True"] * 2


def test_a_schema_that_exhausts_memory_is_refused(compiler):
    with pytest.raises(ConstraintError, match=r"memory|took longer"):
        compiler.compile(schema(enum=["a"], pattern="((a{1000}){1000}){1000}")).result()


def test_work_goes_on_after_every_worker_and_their_parent_are_killed(compiler):
    fork_server = psutil.Process(compiler.workers.pid)
    family = [*fork_server.children(), fork_server]
    for process in family:
        process.kill()
    assert gone(family)
    assert takes(compiler.compile(schema(const="again")).result().matcher(), VOCABULARY, '"again"')


def test_busy_workers_die_with_the_process_that_owns_them():
    program = f"""
import sys
from thinkgate.grammar.constraints import *
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.pool import WorkerPool
workers = WorkerPool(TokenizerInfo.of_bytes(), GrammarSettings(compile_seconds=200))
workers.warm()
workers.submit("compile", ({endless(0)!r},), print)
print(flush=True)
sys.stdin.read()
"""
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", program], cwd=root, stdin=-1, stdout=-1) as owner:
        owner.stdout.readline()
        time.sleep(0.5)
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert family and gone(family)
