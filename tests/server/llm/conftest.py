from functools import partial

import pytest

from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.server.llm import loading
from thinkgate.server.service import Service


@pytest.fixture(scope="session")
def load():
    """Makes an `LLM` on an engine build of the caller's choice."""

    def load(build, model, **options):
        from thinkgate import LLM

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loading, "Service", partial(Service, make_engine=partial(AsyncEngine, build=build)))
            return LLM(model, **options)

    return load
