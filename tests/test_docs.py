"""The manual's code runs, its links lead somewhere, and it names the flags, fields and metrics that there are.

Scripts and curl commands run on the real engine, with a model that recites. Other commands are parsed.
"""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import nullcontext
from functools import partial

import pytest

import thinkgate
from tests.support.canned import Canned
from tests.support.scripted import Recital
from tests.support.serving import HERO, REPLIES, ROOT, serve_in_thread, write_model
from tests.support.surface import flags_of
from tests.support.vision import LAYOUT, receipt, write_seeing
from thinkgate import LLM
from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.server.api.anthropic.request import MessagesRequest
from thinkgate.server.api.chat import ChatCompletionRequest
from thinkgate.server.api.completions import CompletionRequest
from thinkgate.server.api.responses.request import ResponsesRequest
from thinkgate.server.cli import main
from thinkgate.server.llm import loading
from thinkgate.server.options.flags import parse_serve
from thinkgate.server.options.words import flags_from_mapping, normalize_flags
from thinkgate.server.service import Service

MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text() for page in MANUAL)
ADDRESS = "http://127.0.0.1:8000"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RECITAL = Recital(
    (
        ("Ada Lovelace", '<think>Hm.</think>{"city": "London", "year": 1815}'),
        ("13.50 EUR", '<think>Hm.</think>{"number": "A-7", "issued": "2026-03-14", "total": 13.5}'),
        *REPLIES,
    )
)
PRINTED = {
    "start.md": "Hm.\ncity='London' year=1815\n",
    "python.md": "number='A-7' issued=datetime.date(2026, 3, 14) total=13.5 ()\n",
    "images.md": "total=6.5\n",
    "agents.md": "It is cold.\nOne, two",
}


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text()) if kind == language]


def pages_with(language):
    pages = [page for page in MANUAL if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def commands(page):
    """The words of each shell command."""
    for block in blocks(page, "sh"):
        pending = ""
        for line in block.replace("\\\n", " ").splitlines():
            pending += line + "\n"
            try:
                words = shlex.split(pending, comments=True)
            except ValueError:  # A quotation goes on in the next line.
                continue
            pending = ""
            if words:
                yield words
        assert not pending


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--max-model-len=3000", "--served-model-name", "Qwen/Qwen3-8B", "HuggingFaceTB/SmolLM3-3B")
    with serve_in_thread(write_model(tmp_path_factory.mktemp("model")), RECITAL, *flags) as client:
        yield client


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Takes the place of `LLM`. It checks the options, and gives a model that needs no download."""
    loaded = {}

    def stand_in(model, **options):
        parse_serve([model, *flags_from_mapping(options)])
        if (sees := "VLM" in model) not in loaded:
            build = Canned('{"total": 6.5}', image_layout=LAYOUT) if sees else RECITAL
            folder = (write_seeing if sees else write_model)(tmp_path_factory.mktemp("model"))
            with pytest.MonkeyPatch.context() as patch:
                engine = partial(AsyncEngine, build=build)
                patch.setattr(loading, "Service", partial(Service, make_engine=engine))
                loaded[sees] = LLM(folder, max_model_len=3000)
        return nullcontext(loaded[sees])

    yield stand_in
    for llm in loaded.values():
        llm.close()


@pytest.fixture
def address(server, tmp_path, monkeypatch):
    """The server's. The working folder has the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    receipt(Soup=6.5).save("receipt.png")
    (tmp_path / "schema.json").write_text(json.dumps(HERO))
    return str(server.base_url).rstrip("/")


@pages_with("python")
def test_scripts_run(page, address, stand_in, monkeypatch, capsys):
    monkeypatch.setattr(thinkgate, "LLM", stand_in, raising=False)
    for code in blocks(page, "python"):
        exec(compile(code.replace(ADDRESS, address), page.name, "exec"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert printed.strip() and "None" not in printed and printed.startswith(PRINTED.get(page.name, ""))


@pages_with("sh")
def test_commands_run_or_parse(page, address):
    for words in commands(page):
        match words:
            case ["curl", *rest] if shutil.which("curl"):
                rest = [word.replace(ADDRESS, address) for word in rest]
                reply = json.loads(subprocess.check_output(["curl", "-sS", "--fail", *rest]))
                assert reply.get("served") or reply["choices"][0]["finish_reason"] == "stop"
            case ["thinkgate", command, *rest]:
                rest = rest[: next((at for at, word in enumerate(rest) if word in "<>|"), None)]
                is_serving = command in ("serve", "run-batch", "chat")
                main._parser().parse_args([command, *(normalize_flags(rest) if is_serving else rest)])
            case ["make", target, *_]:
                assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


def test_json_and_toml_parse():
    for page in MANUAL:
        assert all(map(json.loads, blocks(page, "json"))) and all(map(tomllib.loads, blocks(page, "toml")))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_index_has_every_page():
    broken, indexed = [], set()
    for page in (*MANUAL, ROOT / "CHANGELOG.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
            if page == ROOT / "docs/README.md":
                indexed.add(target)
    assert broken == []
    assert {page.name for page in MANUAL if page not in indexed} == {"README.md"}


def test_the_files_and_benchmarks_that_are_named_exist():
    paths = re.findall(
        r"[` ]((?:server|engine|grammar|reasoning|tests|docker|examples)/[\w/.-]*[\w/])[`\s]", TEXT
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []
    modules = re.findall(r"\bbenchmarks\.\w+", TEXT)
    assert [name for name in modules if not importlib.util.find_spec(name)] == []


def test_the_flags_that_are_named_exist_and_those_of_each_command_are_named(capsys):
    for command in ("serve", "chat", "run-batch", "check", "bench"):
        with pytest.raises(SystemExit):
            main.main([command, "--help"])
    listed = re.findall(r"^  (?:-\w+.*?, )?(--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    assert len(listed) > 100 and set(listed) - set(re.findall(r"--[a-z-]+", TEXT)) == set()
    # Benchmarks' flags stand after their command, and vLLM's other flags are hidden ones of `serve`.
    quoted = set(re.findall(r"`(--[a-z-]+)[`. ]", TEXT)) - {"--model_args", "--no-"}
    known = {flag for flags in flags_of(main._parser()).values() for flag in flags}
    tools = "".join(
        path.read_text() for path in [*(ROOT / "benchmarks").rglob("*.py"), ROOT / "tests/conftest.py"]
    )
    assert {flag for flag in quoted - known if f'"{flag}"' not in tools} == set()


def test_every_route_request_field_and_metric_is_named(server):
    words = set(re.findall(r"\w+", TEXT))
    requests = (ChatCompletionRequest, CompletionRequest, ResponsesRequest, MessagesRequest)
    assert {name for request in requests for name in request.model_fields} - words == set()
    metrics = re.findall(r"^# TYPE thinkgate:(\w+)", server.get("/metrics").text, re.MULTILINE)
    assert {name for name in metrics if not name.endswith("_created")} - words == set()
    routes = server.get("/openapi.json").json()["paths"]
    assert [route for route in routes if route.replace("{name}", "NAME") not in TEXT] == []
