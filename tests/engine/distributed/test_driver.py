from contextlib import closing
from functools import partial

import pytest
import torch

from tests.support.decoders import (
    MIXTURE,
    load,
    make_batch,
    random_texts,
    reference_logits,
    save_as_fp8,
    save_tiny,
    served_logits,
)
from tests.support.ranks import on_ranks
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.distributed.driver import Driver
from thinkgate.engine.distributed.worker import Worker
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.shard import Shard
from thinkgate.engine.modeling.weights import Weights


@pytest.fixture(autouse=True)
def threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def sharded(folder, size, **options):
    return closing(load(folder, loader=partial(Driver, size=size), **options))


def assert_same_logits(model, reference):
    texts = random_texts()
    with torch.inference_mode():
        served = served_logits(model, texts)
    torch.testing.assert_close(served, reference_logits(reference, texts), atol=1e-4, rtol=1e-4)


def test_two_ranks_give_the_logits_embeddings_and_aux_states_of_one(tmp_path):
    reference = save_tiny(tmp_path, "llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    batch, whole = make_batch([(1, 0, [0, 64, 65, 130])]), load(tmp_path)
    with sharded(tmp_path, 2) as model:
        with model.checking_kernels():
            assert_same_logits(model, reference)
        assert model.traits.kv_bytes_per_token == whole.traits.kv_bytes_per_token // 2
        assert torch.equal(model.embed(batch.tokens), whole.embed(batch.tokens))
        model.set_aux_hidden_state_layers([1])
        whole.set_aux_hidden_state_layers([1])
        torch.testing.assert_close(model.forward(batch), whole.forward(batch), atol=1e-4, rtol=1e-4)


def test_three_ranks_share_a_kv_head_and_split_fp8_experts_unevenly(tmp_path):
    shapes = {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 8, "moe_intermediate_size": 128}
    save_tiny(tmp_path, "qwen3_moe", **MIXTURE | shapes)
    reference = save_as_fp8(tmp_path, "block")
    on_ranks(3, lambda shard: assert_same_logits(load(tmp_path, shard=shard), reference))


def test_the_transformers_backend_is_split_by_transformers_plan(tmp_path):
    reference = save_tiny(tmp_path, "qwen3", vocab_size=132, head_dim=16)
    with sharded(tmp_path, 2, implementation="transformers") as model:
        assert "transformers" in model.traits.description
        assert_same_logits(model, reference)


def test_a_rank_holds_only_its_shard(tmp_path, monkeypatch):
    # Packing copies in any case. Other kernels keep the tensor that they are given.
    monkeypatch.setenv("THINKGATE_CPU_KERNELS", "torch")
    save_tiny(tmp_path, "llama")
    options = LoadOptions(torch.device("cpu"), torch.float32, 8, shard=Shard(1, 2))
    weights = Weights(Checkpoint.find(str(tmp_path)), options)
    part = weights.matrix("lm_head", [131, 64], options.shard.part(131)).weight
    assert torch.equal(part, weights.tensor("lm_head.weight")[65:])
    assert part.untyped_storage().nbytes() == 66 * 64 * 4


def test_a_size_that_does_not_fit_the_model_or_the_machine_is_refused(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    with pytest.raises(
        StartupError, match=r"3 does not divide the model's 4 attention heads .* one of 1, 2, 4"
    ):
        sharded(tmp_path, 3)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(StartupError, match="needs 2 GPUs from cuda:1 on, and torch sees 2"):
        sharded(tmp_path, 2, device="cuda:1")


def test_a_worker_replays_the_calls_that_were_captured_with_each_graph(tmp_path, monkeypatch):
    """The bookkeeping alone, with stand-ins for CUDA's graphs."""
    save_tiny(tmp_path, "llama")
    calls, replayed = [], []

    class Capturing(Platform):
        capturing = True

        def capture(self, function):
            function()
            return partial(replayed.append, calls[-1])

    class Shard1:
        def logits(self, hidden):
            calls.append(("logits", len(hidden)))

        def forward(self, batch):
            calls.append(("forward", len(batch.tokens)))

    with sharded(tmp_path, 1) as model, monkeypatch.context() as patch:
        patch.setattr(model, "_send", Worker(Shard1(), Capturing(torch.device("cpu"))).execute)
        patch.setattr(model, "_platform", Capturing(torch.device("cpu")))
        patch.setattr(
            "thinkgate.engine.distributed.worker.receive_batch",
            lambda command, _: make_batch([(0, 0, [1, 2])]),
        )
        model.logits(model.forward(make_batch([(0, 0, [1, 2])])))
        first = model.announce(lambda: replayed.append("first"))
        draft = model.announce(lambda: replayed.append("draft"))
        model.logits(torch.zeros(5, 64))
        second = model.announce(lambda: replayed.append("second"))
        for replay in (second, draft, first):
            replay()
    assert replayed == [("logits", 5), "second", "draft", ("forward", 2), ("logits", 2), "first"]
