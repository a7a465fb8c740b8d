import pytest

from tests.support.scripted import Recital
from tests.support.serving import REPLIES, serve_in_thread, write_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def reciting(folder):
    """A client of the whole server: the real engine, with a draft, on a model that recites REPLIES."""
    flags = ("--max-model-len=600", "--draft=scripted", "--speculative-config.adaptive=false")
    with serve_in_thread(folder, Recital(REPLIES), *flags) as client:
        yield client
