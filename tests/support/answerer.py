"""A scripted model that goes by the text of its reply, and so follows the server back into its thought."""

import json

from tests.support.scripted import generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format

CODE = JsonSchema(
    json.dumps({"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]})
)
RETHOUGHT = "should be."


class Answerer:
    """Writes `thought`, and then `answer(the thought as it stands)`. A second thought is `afterthought`."""

    def __init__(self, vocabulary=None):
        self.vocabulary = vocabulary or build_vocabulary()
        self.thought, self.afterthought, self.answer = "", " Fine.</think>", lambda thought: ""

    def __call__(self, context):
        text = self.spell(context[1:])
        thought, closed, answer = text.partition("</think>")
        if closed or "<tool_call>" in text:
            answer = answer.lstrip() if closed else text[text.index("<tool_call>") :]
            rest = self.answer(thought)[len(answer) :]
        elif RETHOUGHT in text:
            rest = self.afterthought[len(text.rpartition(RETHOUGHT)[2]) :]
        else:
            rest = self.thought[len(text) :]
        return self.vocabulary.encode(rest[:40] or "<|im_end|>")[0]

    def draft(self, context):
        return self(context) if len(context) % 7 else 0

    def spell(self, token_ids):
        return b"".join(self.vocabulary.pieces[token] for token in token_ids).decode(errors="replace")

    def core(self, draft_length, **settings):
        speculative = SpeculativeConfig("draft_model", num_speculative_tokens=draft_length, adaptive=False)
        settings = {"reasoning": find_format("qwen3"), "max_model_len": 1024, "block_size": 4} | settings
        if not draft_length:
            return scripted_core(self.vocabulary, self, **settings)
        return scripted_core(self.vocabulary, self, self.draft, speculative=speculative, **settings)

    def ask(self, core, constraint=CODE, max_tokens=600, phase=Phase.REASONING, between_steps=None, **fields):
        defaults = {
            "conversation": True,
            "marker_padding": ("\n", "\n"),
            "streamed": False,
            "second_thoughts": True,
        }
        sampling = fields.pop("sampling", SamplingParams(temperature=0))
        request = EngineCoreRequest("r", [1], max_tokens, sampling, constraint, phase, **defaults | fields)
        (reply,) = generate(core, [request], between_steps=between_steps)
        assert core.scheduler.pool.num_free == core.scheduler.pool.capacity
        return reply
