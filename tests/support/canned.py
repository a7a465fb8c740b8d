"""Engine builds that cost next to nothing, for tests and benchmarks of the HTTP side."""

import itertools
import os
import signal
import time
from dataclasses import dataclass
from queue import SimpleQueue

from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import KernelFailure
from thinkgate.engine.modeling.progress import Progress
from thinkgate.engine.protocol import EngineCoreOutput, EngineInfo, Origin, Stats, Token
from thinkgate.reasoning.formats import Phase


@dataclass(frozen=True)
class Canned:
    """An `AsyncEngine(build=...)` with no model, gate or torch behind it, so it starts at once.

    Every reply is `answer`, repeated up to the token limit under `ignore_eos`. "[crash]" ends the process.
    """

    answer: str = "Hello there."
    tokens_a_step: int = 1
    step_seconds: float = 0.001
    image_layout: object = None

    def __call__(self, config):
        return _CannedCore(self, config.max_model_len or 4096)


@dataclass(frozen=True)
class FailsWhenTuned(Canned):
    crash: bool = False
    always: bool = False

    def __call__(self, config):
        if self.crash and config.autotune:
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.always or config.autotune:
            raise KernelFailure("The GPU faulted.")
        return super().__call__(config)


class _CannedCore:
    def __init__(self, canned, max_model_len):
        self.canned, self.vocabulary = canned, build_vocabulary()
        self.info = EngineInfo(max_model_len, len(self.vocabulary), "a canned engine", canned.image_layout)
        self.progress = Progress()
        self.requests, self.inbox, self.running = self, SimpleQueue(), {}
        self.tokens = [
            Token(token, Phase.ANSWER, b"", self.vocabulary.pieces[token], Origin.TARGET)
            for token in self.vocabulary.encode(canned.answer)
        ]

    def add(self, request):
        if b"[crash]" in b"".join(self.vocabulary.pieces[token] for token in request.prompt_token_ids):
            os._exit(3)
        tokens = itertools.cycle(self.tokens) if request.ignore_eos else self.tokens
        finish = "length" if request.ignore_eos or request.max_tokens < len(self.tokens) else "stop"
        self.running[request.id] = (itertools.islice(tokens, request.max_tokens), finish)

    def abort(self, request_id):
        self.running.pop(request_id, None)

    def drain_inbox(self):
        while not self.inbox.empty():
            self.inbox.get()()

    def step(self, send):
        outputs = []
        for request_id, (tokens, finish) in list(self.running.items()):
            outputs.append(
                EngineCoreOutput(request_id, list(itertools.islice(tokens, self.canned.tokens_a_step)))
            )
            if len(outputs[-1].tokens) < self.canned.tokens_a_step:
                outputs[-1].finish = finish
                del self.running[request_id]
        send(outputs, Stats(running=len(self.running)))
        time.sleep(self.canned.step_seconds)
        return bool(outputs)
