"""The wheel, built without its C kernels, which the install for these tests has already compiled."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from tests.support.serving import ROOT, TEMPLATE

PACKAGES = ("server", "engine", "grammar", "reasoning")
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone, for its list of files")


@pytest.fixture(scope="module")
def tracked():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def site(tmp_path_factory, tracked):
    """A folder with the wheel unpacked in it."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in tracked:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, source / name)
    build = [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"]
    subprocess.run(build, cwd=source, env=os.environ | {"CC": "false"}, check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def python(site, folder, *words):
    """Runs in `folder`. With -S the editable install is not seen, so only the wheel can supply thinkgate."""
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [folder, site, *libraries]))}
    done = subprocess.run(
        [sys.executable, "-S", *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_holds_every_source_file_and_no_package_but_thinkgate(site, tracked):
    wanted = {f"thinkgate/{name}" for name in tracked if name.startswith(tuple(f"{p}/" for p in PACKAGES))}
    wanted |= {name for name in tracked if name.startswith("thinkgate/")}
    held = {path.relative_to(site).as_posix() for path in site.rglob("*") if path.is_file()}
    ours = {
        name for name in held if not any(part in name for part in (".dist-info/", "__pycache__/", "/csrc/"))
    }
    assert ours == {name for name in wanted if "/csrc/" not in name}
    assert "thinkgate/py.typed" in ours


def test_the_command_and_its_workers_run_beside_a_users_modules_of_the_same_names(site, tmp_path):
    (tmp_path / "engine").mkdir()
    for name in ("server.py", "grammar.py", "reasoning.py", "engine/__init__.py"):
        (tmp_path / name).write_text("print('mine')")
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    report = python(site, tmp_path, "-m", "thinkgate.server", "check", "schema.json")
    assert report.startswith("The schema is served") and "mine" not in report
    assert python(site, tmp_path, "-c", "import server, grammar, reasoning, engine") == "mine\n" * 4


@pytest.mark.slow
def test_the_python_api_runs_from_a_plain_script_and_under_an_event_loop(site, tmp_path):
    from tests.support.checkpoints import save_pair

    save_pair(tmp_path)
    (tmp_path / "target/chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "script.py").write_text("""if True:
        import asyncio, psutil, thinkgate, typing

        async def main():
            return llm.parse("A?", answer).parsed, (await llm.aparse("A?", answer)).parsed

        answer = typing.Literal["yes"]
        with thinkgate.LLM("target", draft="draft", device="cpu", reasoning_parser="none", show_schema=False) as llm:
            print([reply.parsed for reply in llm.parse(["A?", "B?"], answer)], asyncio.run(main()))
        print(psutil.Process().children(recursive=True), thinkgate.__file__)
    """)
    printed = python(site, tmp_path, "script.py")
    assert printed == f"['yes', 'yes'] ('yes', 'yes')\n[] {site}/thinkgate/__init__.py\n"


def test_a_clone_spells_out_every_package_for_editors_and_linters():
    assert all((ROOT / "thinkgate" / name).resolve() == ROOT.resolve() / name for name in PACKAGES)


def test_the_ray_config_names_a_function_of_the_wheel(site, tmp_path):
    (application,) = yaml.safe_load((ROOT / "docker/ray-serve.yaml").read_text())["applications"]
    script = """if True:
        import pkgutil, sys, unittest.mock
        for name in ("ray", "ray.serve", "ray.serve.config", "ray.serve.exceptions"):
            sys.modules[name] = unittest.mock.MagicMock()
        build = pkgutil.resolve_name(sys.argv[1])
        build({"flags": "./model --draft ./other", "routing": "affinity"})
        print(build.__name__)
    """
    assert python(site, tmp_path, "-c", script, application["import_path"]) == "build\n"
