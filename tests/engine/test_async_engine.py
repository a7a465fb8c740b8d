import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import psutil
import pytest

from tests.support.canned import Canned, FailsWhenTuned
from tests.support.scripted import Recital
from tests.support.serving import write_model
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine import async_engine
from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.engine.children import child_environment
from thinkgate.engine.config import EngineConfig, SpeculativeConfig, StartupError
from thinkgate.engine.protocol import EngineCoreRequest, ErrorCode, RequestError, SamplingParams

VOCABULARY = build_vocabulary()
RECITAL = Recital((("[long]", "a" * 3000), ("", "Hello.")), step_seconds=0.001)


def request(name, text="Hi"):
    return EngineCoreRequest(
        name, VOCABULARY.encode(f"{text}<|im_start|>assistant\n"), 3000, SamplingParams(temperature=0)
    )


async def read(stream):
    return b"".join([token.answer async for output in stream for token in output.tokens]).decode()


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def running(on_give_up=None, on_stats=None, **settings):
    config = EngineConfig("scripted", max_num_seqs=4, **settings)
    engine = AsyncEngine(config, build=RECITAL, on_stats=on_stats, on_give_up=on_give_up)
    await engine.start()
    try:
        yield engine
    finally:
        await engine.stop()


def test_a_reader_that_leaves_or_lags_frees_its_sequence_and_disturbs_no_one():
    async def scenario():
        stats = []
        async with running(on_stats=stats.append) as engine:
            leaving = engine.submit(request("leaving", "[long]"))
            lagging = engine.submit(request("lagging", "[long]"), max_backlog=20)
            await leaving.admitted()
            assert psutil.Process(engine.pid).environ().get("GOMP_SPINCOUNT") == child_environment().get(
                "GOMP_SPINCOUNT"
            )
            leaving.cancel()
            assert await read(engine.submit(request("other"))) == "Hello."
            await until(lambda: stats[-1].waiting == stats[-1].running == stats[-1].kv_cache_usage == 0)
            with pytest.raises(RequestError, match="20 tokens behind"):
                await read(lagging)

    asyncio.run(scenario())


def test_a_crash_or_a_stall_fails_requests_in_flight_and_is_restarted_until_it_is_given_up():
    async def scenario():
        given_up = asyncio.Event()
        async with running(given_up.set, stall_seconds=3, max_restarts=1) as engine:
            bystander = engine.submit(request("bystander", "[long]"))
            engine.submit(request("crash", "[crash]"))
            with pytest.raises(RequestError, match="died") as caught:
                await read(bystander)
            assert caught.value.code is ErrorCode.UNAVAILABLE and not engine.ready
            with pytest.raises(RequestError, match="try again"):
                engine.submit(request("early"))

            await until(lambda: engine.ready)
            assert (await read(engine.submit(request("after"))), engine.restarts) == ("Hello.", 1)

            assert await read(engine.submit(request("slow", "[slow]"))) == "Hello."

            stalled = engine.pid
            with pytest.raises(RequestError, match=r"stalled .*--stall-timeout"):
                await read(engine.submit(request("hang", "[hang]")))
            await until(given_up.is_set)
            assert engine.given_up and not psutil.pid_exists(stalled)

    asyncio.run(scenario())


def test_an_engine_that_hangs_in_its_restart_is_given_up(monkeypatch):
    monkeypatch.setattr("thinkgate.engine.async_engine._RESTART_SLACK", 0)

    async def scenario():
        given_up = asyncio.Event()
        async with running(given_up.set, stall_seconds=1, max_restarts=1) as engine:
            monkeypatch.setattr("thinkgate.engine.async_engine.child_command", lambda *_: ["sleep", "600"])
            os.kill(engine.pid, signal.SIGKILL)
            await until(given_up.is_set)
            assert engine.restarts == 1 and not psutil.pid_exists(engine.pid)

    asyncio.run(scenario())


@pytest.mark.parametrize("crash", [False, True], ids=["fault", "crash"])
def test_a_start_that_fails_with_tuning_is_made_again_on_the_default_kernels(caplog, crash):
    async def scenario():
        engine = AsyncEngine(EngineConfig("canned"), build=FailsWhenTuned(crash=crash))
        await engine.start()
        try:
            return await read(engine.submit(request("after")))
        finally:
            await engine.stop()

    assert asyncio.run(scenario()) == "Hello there."
    assert caplog.text.count("starts again without tuning") == 1


def test_a_failure_of_the_default_kernels_too_stops_start_up():
    with pytest.raises(StartupError, match="The GPU faulted"):
        asyncio.run(AsyncEngine(EngineConfig("canned"), build=FailsWhenTuned(always=True)).start())


def test_a_start_up_error_in_the_child_reaches_the_caller(tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        asyncio.run(AsyncEngine(EngineConfig(str(tmp_path / "missing"))).start())


PARENT = """
import asyncio, sys
from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.engine.config import EngineConfig
light = not {"torch", "fastapi"} & set(sys.modules)
from tests.support.scripted import Recital
async def main():
    engine = AsyncEngine(EngineConfig("scripted"), build=Recital(()))
    await engine.start()
    print(engine.pid, light, flush=True)
    await asyncio.sleep(600)
asyncio.run(main())
"""


def test_the_facade_imports_no_torch_and_no_child_outlives_a_killed_parent(pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdout=subprocess.PIPE, cwd=pytestconfig.rootpath
    ) as parent:
        try:
            _, light = parent.stdout.readline().split()
            children = psutil.Process(parent.pid).children(recursive=True)
        finally:
            os.kill(parent.pid, signal.SIGKILL)

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert light == b"True" and children and not any(map(alive, children))


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_the_engines_threads_spin_briefly_unless_the_user_chose(monkeypatch, given, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)

    assert child_environment().get("GOMP_SPINCOUNT") == spins


def test_a_restart_loads_the_hub_commits_of_the_first_start(hub, monkeypatch):
    build, sent = Canned(), []
    monkeypatch.setattr(async_engine, "default_build", build)
    send = async_engine._Child.send
    monkeypatch.setattr(async_engine._Child, "send", lambda child, m: (sent.append(m[1]), send(child, m)))
    hub.publish("acme/big", "a"), hub.publish("acme/small", "b")
    drafter = SpeculativeConfig("draft_model", "acme/small")

    async def scenario():
        config = EngineConfig("acme/big", download_dir=str(hub.folder), speculative=drafter)
        engine = AsyncEngine(config, build=build)
        await engine.start()
        hub.publish("acme/big", "c"), hub.publish("acme/small", "d")
        os.kill(engine.pid, signal.SIGKILL)
        await until(lambda: len(sent) == 2)
        await engine.stop()

    asyncio.run(scenario())
    assert [(each.revision, each.speculative.revision) for each in sent] == [("a" * 40, "b" * 40)] * 2


def test_a_folder_whose_tokenizer_has_changed_is_not_loaded_again(tmp_path, caplog):
    async def scenario():
        engine = AsyncEngine(EngineConfig(str(write_model(tmp_path)), max_restarts=1), build=Canned())
        await engine.start()
        (tmp_path / "tokenizer.json").write_text("{}")
        os.kill(engine.pid, signal.SIGKILL)
        await until(lambda: engine.given_up or (engine.restarts and engine.ready))
        await engine.stop()

    asyncio.run(scenario())
    assert "have changed since the server read them" in caplog.text
