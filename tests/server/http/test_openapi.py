import pytest
from fastapi.openapi.models import OpenAPI
from jsonschema import Draft202012Validator

from tests.support.serving import HERO, HERO_FORMAT, WEATHER, chat

DETAILS = {"return_token_ids": True, "return_token_details": True}
EXCHANGES = [
    ("/v1/chat/completions", chat("Oslo?", tools=[WEATHER], stop="a", think="low", logprobs=True, **DETAILS)),
    ("/v1/completions", {"prompt": [1], "max_tokens": 9, "response_format": HERO_FORMAT, **DETAILS}),
    ("/v1/responses", {"input": "Count.", "max_output_tokens": -1, "thinking": True}),
    ("/v1/responses/input_tokens", {"input": "Count."}),
    ("/v1/messages", chat(max_tokens=9)),
    ("/v1/messages/count_tokens", chat()),
    ("/tokenize", {"prompt": "a", "return_token_strs": True}),
    ("/tokenize", chat()),
    ("/detokenize", {"tokens": [1]}),
    ("/v1/schemas/check", HERO),
    *((path, None) for path in ("/v1/models", "/v1/models/{name}", "/health", "/health/live", "/version")),
]


@pytest.fixture(scope="module")
def document(reciting):
    return reciting.get("/openapi.json").json()


def check(document, content, value):
    """Every key of `value` must be described too."""
    schemas = {
        name: {"additionalProperties": False} | each
        for name, each in document["components"]["schemas"].items()
    }
    Draft202012Validator(
        content["application/json"]["schema"] | {"components": {"schemas": schemas}}
    ).validate(value)


def test_the_document_is_openapi_and_lists_the_routes(document):
    OpenAPI.model_validate(document)
    assert document["paths"].keys() == {path for path, _ in EXCHANGES} | {"/health/ready", "/metrics"}


@pytest.mark.parametrize(("path", "body"), EXCHANGES)
def test_requests_and_responses_are_as_described(reciting, document, path, body):
    ((method, operation),) = document["paths"][path].items()
    response = reciting.request(method, path.format(name="tiny"), json=body)
    check(document, operation["responses"]["200"]["content"], response.json())
    if body:
        check(document, operation["requestBody"]["content"], body)
        check(document, operation["responses"]["default"]["content"], reciting.post(path, content="{").json())
