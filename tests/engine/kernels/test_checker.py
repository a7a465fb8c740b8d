"""The self-check must stop a wrong kernel, and never one that only rounds otherwise than its reference."""

from dataclasses import replace

import pytest
import torch

from tests.support.gpus import GPUS
from thinkgate.engine.kernels.checker import Checker, KernelError
from thinkgate.engine.kernels.reference import attention, elementwise
from thinkgate.engine.kernels.tuning.operation import Case
from thinkgate.engine.kernels.types import RMSNorm

PagedAttention = pytest.importorskip("thinkgate.engine.kernels.gpu.attention").PagedAttention


def check(kernel):
    """On a prompt, with an FP8 cache and one outlier among the gains of the keys."""
    torch.manual_seed(0)
    shape = GPUS["H100"].gpu, 4, 2, 64, torch.bfloat16, 16
    operation = PagedAttention(*shape, rotary_size=64, norms=torch.bfloat16, fp8_cache=True)
    operands = operation.operands(Case(300, 1, 300), torch.device("cpu"))
    rotation = operands.rotation
    gains = rotation.rope.key_norm.weight.index_fill(0, torch.tensor(5), 90)
    unturned = torch.tensor([[1.0, 0.0]]).repeat_interleave(32, 1)
    rope = replace(rotation.rope, table=unturned, key_norm=RMSNorm(gains, 1e-6))
    plan = attention.plan_attention(operands.plan.metadata, 4, 2)
    checker = Checker({"rotate_and_attend": attention.rotate_and_attend})
    with checker.checking():
        checker.wrap("rotate_and_attend", kernel)(
            operands.inputs, rope, rotation.positions, rotation.slot_mapping, operands.cache, plan, operands.params
        )  # fmt: skip


def rounding_once(qkv, rope, positions, slots, cache, plan, params):
    """As the Triton kernels do, where the reference also rounds between the norm and RoPE."""
    norms = (RMSNorm(norm.weight.float(), norm.epsilon) for norm in (rope.query_norm, rope.key_norm))
    queries = elementwise.rotate_and_store(
        qkv.float(), type(rope)(rope.table, *norms), positions, slots, cache
    )
    return attention.attend(queries.to(qkv.dtype), cache, plan, params)


def forgetting_the_key_norm(qkv, rope, *rest):
    return rounding_once(qkv, replace(rope, key_norm=rope.query_norm), *rest)


def seeing_too_few_keys(*operands):
    return rounding_once(*operands[:-1], replace(operands[-1], window=200))


def test_keys_with_outliers_may_be_rounded_to_either_neighbour_in_fp8():
    check(rounding_once)


@pytest.mark.parametrize("kernel", [forgetting_the_key_norm, seeing_too_few_keys])
def test_attention_that_stores_or_reads_wrongly_is_stopped(kernel):
    with pytest.raises(KernelError, match="rotate_and_attend differs"):
        check(kernel)


def test_the_reference_never_waits_for_cudnn_to_compile(monkeypatch):
    usual, allowed = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(*arguments, **options):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return usual(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    check(attention.rotate_and_attend)
    assert allowed == {False}
