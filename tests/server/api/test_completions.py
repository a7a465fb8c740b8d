import json

from tests.support.serving import HERO_FORMAT, events
from tests.support.tokenizer import build_vocabulary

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
