import json

import pytest

from tests.support.serving import HERO_FORMAT, events
from tests.support.tokenizer import build_vocabulary
from thinkgate.server.api.writer import to_json, to_json_in_slices

PATH = "/v1/completions"
COUNT, HERO = "Count.<|im_start|>\n", "A hero.<|im_start|>\n"


def complete(client, prompt, **fields):
    response = client.post(PATH, json={"prompt": prompt, "temperature": 0, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def test_plain_text_comes_back_as_the_model_wrote_it(reciting):
    (choice,) = complete(reciting, COUNT, max_tokens=100, echo=True, stop=",")["choices"]
    assert choice["text"] == COUNT + "<think>Say two.</think>\n\nOne"


def test_under_a_constraint_the_text_is_the_answer_alone(reciting):
    (choice,) = complete(reciting, HERO, response_format=HERO_FORMAT)["choices"]
    assert json.loads(choice["text"])["age"] == 7 and choice["reasoning"] == "A fox 🦊."


def test_each_prompt_of_a_batch_has_its_choices_and_counts_once(reciting):
    prompts = [build_vocabulary().encode(text) for text in (COUNT, HERO)]
    reply = complete(reciting, prompts, n=2)
    assert [choice["text"][7:10] for choice in reply["choices"]] == ["Say", "Say", "A f", "A f"]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))
    assert reply["usage"]["completion_tokens"] == 4 * 16


def test_streamed_logprobs_point_into_the_text(reciting):
    chunks = events(reciting.post(PATH, json={"prompt": COUNT, "logprobs": 1, "stream": True}))
    choices = [chunk["choices"][0] for chunk in chunks]
    text = "".join(choice["text"] for choice in choices)
    tokens = [token for choice in choices for token in choice["logprobs"]["tokens"]]
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    assert len(tokens) == 16
    assert all(text.startswith(token, offset) for token, offset in zip(tokens, offsets, strict=True))


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echoed_prompt_has_logprobs_whole_and_streamed(reciting, max_tokens):
    fields = {"prompt": f"Zoë. {COUNT}", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "n": 2}
    reply = complete(reciting, **fields)
    chunks = events(reciting.post(PATH, json=fields | {"stream": True, "temperature": 0}))
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens
    for choice in reply["choices"]:
        logprobs, text = choice["logprobs"], choice["text"]
        assert (text == fields["prompt"]) == (max_tokens == 0) and choice["finish_reason"] == "length"
        assert len(logprobs["tokens"]) == reply["usage"]["prompt_tokens"] + max_tokens
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert all(value <= 0 for value in logprobs["token_logprobs"][1:])
        placed = zip(logprobs["tokens"], logprobs["text_offset"], strict=True)
        assert all(text.startswith(token, offset) for token, offset in placed if token.isascii())
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == text
        assert {
            key: [each for part in parts for each in part["logprobs"][key]] for key in logprobs
        } == logprobs


def test_echoing_a_reply_gives_the_logprobs_that_it_was_generated_with(reciting):
    (generated,) = complete(reciting, COUNT, logprobs=0, max_tokens=5, return_token_ids=True)["choices"]
    ids = generated["prompt_token_ids"] + generated["token_ids"]
    (echoed,) = complete(reciting, ids, logprobs=0, max_tokens=0, echo=True)["choices"]
    assert echoed["logprobs"]["token_logprobs"][-5:] == pytest.approx(generated["logprobs"]["token_logprobs"])


def test_a_large_reply_is_encoded_in_slices_to_the_same_text():
    entries = [{"token": "é", "top": [{"a": None}]}] * 600
    reply = {
        "choices": [{"ids": list(range(600)), "logprobs": {"content": entries, "none": []}}] * 2,
        "usage": {},
    }
    assert to_json_in_slices(reply) == to_json(reply)
