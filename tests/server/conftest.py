import pytest

from tests.support.scripted import Recital
from tests.support.serving import REPLIES, load_model, serve_in_thread, write_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def reciting(folder):
    """A client of the whole server: the real engine, with a draft, on a model that recites REPLIES."""
    flags = ("--max-model-len=600", "--draft=scripted", "--speculative-config.adaptive=false")
    with serve_in_thread(folder, Recital(REPLIES), *flags) as client:
        yield client


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The text side alone, with no engine."""
    return load_model(write_model(tmp_path_factory.mktemp("model"), generation={"top_k": 20, "top_p": 0.95}))
