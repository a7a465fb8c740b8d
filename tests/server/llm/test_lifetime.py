"""However a call or a script ends, its sequences are freed and no process stays."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.canned import Canned
from tests.support.serving import ROOT, eventually
from thinkgate import Error

ENDLESS = {"ignore_eos": True}
SLOW = Canned(step_seconds=0.05)
SCRIPT = """
import functools, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
from tests.support.canned import Canned
from thinkgate import LLM
from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.server.llm import loading

build = Canned(step_seconds=0.05)
loading.Service = functools.partial(loading.Service, make_engine=functools.partial(AsyncEngine, build=build))
llm = LLM(sys.argv[1])
print(llm.chat("Hi.").content, flush=True)
if input():
    print("running", flush=True)
    llm.chat(["Go."] * 3, ignore_eos=True, progress=False)
"""


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_abandoned_calls_are_freed_a_crash_is_survived_and_closing_ends_all(load, folder):
    llm = load(SLOW, folder, max_restarts=9)
    engine = llm._background.service.engine
    for _ in llm.stream("Go.", **ENDLESS):
        break
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(llm.achat(["Go."] * 3, **ENDLESS), 0.2))
    eventually(lambda: not engine._streams)
    with ThreadPoolExecutor() as pool:
        interrupted = pool.submit(llm.chat, "Hi.")
        eventually(lambda: engine._streams)
        psutil.Process(engine.pid).kill()
        assert interrupted.result().content == "Hello there." and engine.restarts == 1
        running, process = pool.submit(llm.chat, ["Go."] * 3, **ENDLESS), psutil.Process(engine.pid)
        eventually(lambda: engine._streams)
        llm.close()
        assert have_ended([process]) and running.exception().code == "closed"
    with pytest.raises(Error, match="closed"):
        llm.chat("Hi.")


def test_one_ctrl_c_stops_a_plain_call_inside_asyncio_run(load, folder):
    def interrupt():
        eventually(lambda: engine._streams)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def main(call):
        threading.Thread(target=interrupt).start()
        finished.append(list(call("Go.", max_tokens=400, **ENDLESS)))

    # asyncio leaves the signal alone where it is ignored, as in a background job.
    finished, handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with load(SLOW, folder) as llm:
            engine = llm._background.service.engine
            for call in (lambda text, **options: llm.chat([text], **options), llm.stream):
                with pytest.raises(KeyboardInterrupt):
                    asyncio.run(main(call))
                eventually(lambda: not engine._streams)
            assert not finished and llm.chat("Hi.").content == "Hello there."
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.slow
def test_an_llm_that_nothing_refers_to_is_closed(load, folder):
    llm = load(SLOW, folder)
    process = psutil.Process(llm._background.service.engine.pid)
    del llm
    gc.collect()
    assert have_ended([process])


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "SIGINT", "SIGKILL", "SIGINT while loading"])
def test_a_script_with_no_guard_and_no_close_leaves_no_process(folder, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SCRIPT, folder], cwd=ROOT, text=True, **pipes) as script:
        try:
            if "loading" not in ending:
                assert script.stdout.readline() == "Hello there.\n"

            children = eventually(lambda: psutil.Process(script.pid).children(recursive=True))
            if ending in ("SIGINT", "SIGKILL"):
                print("go", file=script.stdin, flush=True)
                assert script.stdout.readline() == "running\n"
            if ending != "exit":
                script.send_signal(getattr(signal, ending.split()[0]))
            _, errors = script.communicate("\n" if ending == "exit" else None, timeout=60)
        finally:
            script.kill()
    eventually(lambda: have_ended(children))
    assert errors.count("Traceback") == errors.count("\nKeyboardInterrupt") == ("SIGINT" in ending), errors
