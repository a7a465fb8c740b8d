"""SmolVLM with its real weights, against transformers' own processor and model."""

import json
from contextlib import closing

import pytest
import torch
import transformers

from tests.support.scripted import generate
from tests.support.serving import chat, engine_request, load_model
from tests.support.vision import receipt, showing
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.startup.load import build_core

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = {"longest_edge": 1024}
LUNCH, SNACK = receipt(Soup=6.5, Pasta=14.2, Tea=3.1), receipt(Cake=4.25, Coffee=3.4)
QUESTION = "What is the total of each receipt?"
TOTAL = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


def serve(folder, draft):
    """Returns the requests for both orders of the receipts and for the first again, their replies, and each total."""
    flags = ["--device=cpu", "--max-model-len=600", "--max-num-seqs=2", "--max-num-batched-tokens=100"]
    text = load_model(folder, *flags, f"--draft={draft}", "--mm-processor-kwargs", json.dumps({"size": SIZE}))
    core, stats = build_core(text.settings.engine), []
    text = text.started(core.info)

    def request(*items, **fields):
        return engine_request(text, chat([showing(*items)], **fields))

    long = {"max_tokens": 80, "ignore_eos": True, "logprobs": True, "temperature": 0.7, "seed": 1}
    requests = [request(*pair, QUESTION, **long) for pair in ((LUNCH, SNACK), (SNACK, LUNCH), (LUNCH, SNACK))]
    singles = [
        request(each, "What is the total?", json_schema=TOTAL, max_tokens=40) for each in (LUNCH, SNACK)
    ]
    with closing(core.requests):
        totals = [json.loads(reply.answer)["total"] for reply in generate(core, singles)]
        replies = [*generate(core, requests[:2], stats), *generate(core, requests[2:])]
    assert any(report.preemptions for report in stats)
    assert replies[2].last.cached_tokens > requests[2].images[1].start
    assert [token.logprobs for token in replies[2].tokens] == [token.logprobs for token in replies[0].tokens]
    return requests, replies, totals


@pytest.mark.timeout(900)
def test_two_receipts_are_read_as_transformers_reads_them_with_and_without_drafts(monkeypatch):
    folder = Checkpoint.find(MODEL).folder
    monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", lambda *_: 58)
    requests, replies, totals = serve(folder, "none")
    assert totals == [23.8, 7.65]
    assert [reply.ids for reply in serve(folder, "self")[1]] == [reply.ids for reply in replies]

    processor = transformers.AutoProcessor.from_pretrained(folder)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    for request, reply, pair in zip(requests, replies, ([LUNCH, SNACK], [SNACK, LUNCH]), strict=False):
        inputs = processor(text=text, images=[pair], size=SIZE, return_tensors="pt")
        prompt = inputs.input_ids[0].tolist()
        assert request.prompt_token_ids == prompt
        with torch.no_grad():
            logits = oracle(
                input_ids=torch.tensor([prompt + reply.ids]), pixel_values=inputs.pixel_values
            ).logits
        expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(reply.ids)), reply.ids].tolist()
        chosen = [token.logprobs.chosen for token in reply.tokens]
        assert chosen == pytest.approx(expected, abs=2e-3)
