from importlib import metadata

import pytest

TEXT = "Größe: 東京 🦊\n  indented<|im_end|>"


def test_text_survives_tokenize_and_detokenize(reciting, model):
    reply = reciting.post("/tokenize", json={"prompt": TEXT, "return_token_strs": True}).json()
    assert reply["tokens"] == model.vocabulary.encode(TEXT) and reply["token_strs"][-1] == "<|im_end|>"
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 600)
    assert reciting.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": TEXT}


def test_a_text_longer_than_the_context_is_counted(reciting):
    assert reciting.post("/tokenize", json={"prompt": "x" * 5000}).json()["count"] == 5000


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "x" * 1_100_000}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_names_its_parameter(reciting, path, body, param):
    response = reciting.post(path, json=body)
    assert response.is_client_error and response.json()["error"]["param"] == param


def test_the_version_is_the_packages(reciting):
    assert reciting.get("/version").json() == {"version": metadata.version("thinkgate")}
