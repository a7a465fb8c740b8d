"""Where reasoning is not in the list, the tokens that have logprobs spell the content."""

import pytest

from tests.support.serving import HERO_FORMAT, WEATHER, chat, events
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.protocol import Logprobs, Origin, Token
from thinkgate.reasoning.formats import Phase
from thinkgate.server.api.logprobs import ContentLogprobs
from thinkgate.server.outputs.events import Delta


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        ("A hero.", {"response_format": HERO_FORMAT}),
        ("A hero.", {"max_tokens": 31, "max_output_tokens": 31}),
        ("Count.", {"stop": ["hree", "two!"]}),
        ("Count.", {"tools": [WEATHER], "skip_special_tokens": False}),
        ("Count.", {"skip_special_tokens": False}),
        ("Oslo?", {"tools": [WEATHER]}),
    ],
)
def test_chat_and_responses_spell_their_content_whole_and_streamed(reciting, prompt, fields):
    body = chat(prompt, input=prompt, logprobs=True, top_logprobs=1, include_reasoning=False, **fields)
    (choice,) = reciting.post("/v1/chat/completions", json=body).json()["choices"]
    entries, content = choice["logprobs"]["content"], choice["message"]["content"] or ""
    assert "".join(entry["token"] for entry in entries) == content
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == content
    stream = events(reciting.post("/v1/responses", json=body | {"stream": True, "include_reasoning": True}))
    parts = [item["content"][0] for item in stream[-1]["response"]["output"] if item["type"] == "message"]
    deltas = [event for event in stream if event["type"] == "response.output_text.delta"]
    for source in (parts, deltas):
        assert [entry for each in source for entry in each["logprobs"]] == entries


def test_a_completion_spells_its_text(reciting):
    prompt = "<|im_start|>user\nA hero.<|im_end|><|im_start|>assistant\n"
    body = {"prompt": prompt, "response_format": HERO_FORMAT, "logprobs": 1, "include_reasoning": False}
    (choice,) = reciting.post("/v1/completions", json=body).json()["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert "".join(tokens) == choice["text"] != ""
    assert all(choice["text"].startswith(token, at) for token, at in zip(tokens, offsets, strict=True))


def test_held_bytes_go_back_to_their_tokens_and_a_token_that_is_partly_content_is_trimmed():
    vocabulary = build_vocabulary()

    def token(text, released, logprob):
        (token_id,) = vocabulary.encode(text)
        return Token(token_id, Phase.ANSWER, b"", released, Origin.TARGET, Logprobs(logprob, []))

    tokens = [token("\n", b"", -1), token("<", b"", -2), token("b", b"<b", -3), token("Step", b"Step", -4)]
    scored = ContentLogprobs(vocabulary, False).read(Delta(0, tokens, content="<bSt", finish="stop"))
    assert [(each.text, each.logprobs.chosen) for each in scored] == [("<", -2), ("b", -3), ("St", -4)]
