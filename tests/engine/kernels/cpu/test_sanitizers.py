"""The C, built with warnings as errors and run under sanitizers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from thinkgate.engine.kernels.cpu import abi

HERE, SOURCES = Path(__file__).parent, Path(abi.__file__).parent / "csrc"
GCC = ["gcc", "-std=gnu11", "-O1", "-g1", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"]
RUN_TESTS = """
import sys, pytest
from thinkgate.engine.kernels.cpu import abi
abi.library_path = lambda: sys.argv[1]
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", "--capture=sys", *sys.argv[2:]]))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloading a sanitizer needs Linux")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.slow
def test_the_kernels_tests_touch_no_memory_out_of_bounds_and_nothing_undefined(tmp_path, pytestconfig):
    flags = [*GCC, "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: run(*flags, "-c", source, cwd=tmp_path), SOURCES.glob("*.c")))
    library = tmp_path / "kernels.so"
    run(*flags, "-shared", *tmp_path.glob("*.o"), "-o", library, "-lm")
    preload = " ".join(
        run("gcc", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so.6")
    )
    environment = os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [HERE / f"test_{name}.py" for name in ("gemm", "ops", "decoder")]
    tests += [HERE.parent / "test_sampling.py", "-k", "not triton"]
    assert " passed" in run(
        sys.executable, "-c", RUN_TESTS, library, *tests, env=environment, cwd=pytestconfig.rootpath
    )


def test_the_thread_pool_runs_each_task_once_with_no_race(tmp_path):
    run(*GCC, "-fsanitize=thread", HERE / "pool_stress.c", SOURCES / "pool.c", "-o", tmp_path / "stress")
    # Older runtimes of this sanitizer cannot cope with a recent kernel's address randomization.
    run("setarch", "-R", tmp_path / "stress")
