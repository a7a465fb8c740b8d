"""The C and Triton samplers against the reference, and the reference against what it promises."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support.kernels import DEVICE, DTYPES, TRITON, normal
from tests.support.operands import FILTERS, make_rows, varied_logits
from thinkgate.engine.kernels.checker import KernelError
from thinkgate.engine.kernels.cpu import abi
from thinkgate.engine.kernels.dispatch import REFERENCE, checked, cpu_kernels
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata, apply_penalties
from thinkgate.engine.kernels.reference.sampling import MAX_WIDTH, MaskReport, gumbel_noise

TABLE_WIDTH = 4100
integers = partial(torch.tensor, dtype=torch.int32, device=DEVICE)


@pytest.fixture(params=[*abi.backends(), "triton"])
def kernels(request):
    return TRITON if request.param == "triton" else cpu_kernels(request.param)


def placed(kernels, *operands):
    """The operands on the device that these kernels run on."""

    def move(operand):
        if isinstance(operand, torch.Tensor) or operand is None:
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, operand)
        return type(operand)(*map(move, vars(operand).values()))

    return operands if kernels is TRITON else tuple(map(move, operands))


def assert_like_the_reference(kernels, logits, rows, width=MAX_WIDTH):
    logits, rows = placed(kernels, logits, rows)
    expected_ids, expected_chances = REFERENCE.rank(logits, rows, MAX_WIDTH)
    ids, chances = kernels.rank(logits, rows, width)
    assert (
        kernels.sample(logits, rows).tolist() == REFERENCE.sample(logits, rows).tolist() == ids[:, 0].tolist()
    )
    assert ids.tolist() == expected_ids[:, :width].tolist()
    torch.testing.assert_close(chances, expected_chances[:, :width], rtol=1e-3, atol=1e-7)
    assert (chances.diff() <= 0).all() and (chances.sum(1) <= 1 + 1e-6).all()
    return ids, chances


def penalties_for(table_indices, raw_indices):
    count, biases = len(table_indices), normal(3, TABLE_WIDTH)
    biases[:, ::9] = -torch.inf
    return PenaltyMetadata(
        table_indices=integers(table_indices),
        drafts=integers([[5, 5, -1, 2100], [5, 8, -7, 2100]])[:, :count],
        repetition=1 + normal(count).abs(),
        presence=normal(count),
        frequency=normal(count),
        counts=torch.randint(7, (3, TABLE_WIDTH), device=DEVICE).short(),
        biases=biases,
        raw_indices=integers(raw_indices),
        raw=torch.zeros(3, TABLE_WIDTH, device=DEVICE),
    )


@pytest.mark.parametrize("name", FILTERS)
def test_samples_and_candidates_equal_the_references(kernels, name):
    assert_like_the_reference(kernels, *varied_logits(FILTERS[name]))


def test_a_batch_may_mix_filters_and_be_a_view_of_wider_half_precision_logits(kernels):
    logits = normal(len(FILTERS), 700, dtype=DTYPES[1], scale=2)[:, 3:-4]
    logits[:, ::3] = -torch.inf
    assert_like_the_reference(kernels, logits, make_rows(list(FILTERS.values())), width=3)


def test_a_row_with_too_few_tokens_repeats_its_sample_with_no_chance(kernels):
    logits = torch.full((4, 501), -torch.inf, device=DEVICE)
    logits[:3, [3, 77, 500]] = normal(3, 3)
    rows = make_rows([(2.0, 20, 0.99, 0.0), (0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0)])
    ids, chances = assert_like_the_reference(kernels, logits, rows)
    assert ids[:3, :3].sort().values.tolist() == [[3, 77, 500]] * 3
    assert (ids[:, 3:] == ids[:, :1]).all() and not chances[:, 3:].any() and not chances[3].any()


@pytest.mark.parametrize(
    ("size", "dtype"), [(4000, DTYPES[0]), (TABLE_WIDTH, DTYPES[1]), (4200, DTYPES[0])], ids=str
)
def test_penalties_apply_and_raw_logits_are_saved_for_a_vocabulary_of_any_padding(kernels, size, dtype):
    logits = normal(4, size, dtype=dtype)
    logits[:, [5, 8, 2100, -1]] += 12  # The earlier drafts must be among the candidates.
    rows = make_rows([FILTERS[name] for name in ("greedy", "none", "top-k and top-p", "greedy")])
    logits, rows = placed(
        kernels, logits, replace(rows, penalties=penalties_for([2, -1, 0, 0], [1, 0, -1, -1]))
    )
    before, expected = logits.clone(), replace(rows.penalties, raw=torch.zeros_like(rows.penalties.raw))
    tokens = REFERENCE.sample(apply_penalties(logits, expected), replace(rows, penalties=None))
    assert kernels.sample(logits, rows).equal(tokens)
    assert rows.penalties.raw.equal(expected.raw) and expected.raw[1, :4000].equal(logits[0, :4000].float())
    assert_like_the_reference(kernels, logits, rows)
    assert logits.equal(before)


@pytest.mark.parametrize("name", [*abi.backends(), "triton", REFERENCE.name])
def test_a_masked_row_reports_its_allowed_mass_and_best_token_before_penalties(name):
    kernels, logits = TRITON if name == "triton" else cpu_kernels(name), normal(4, TABLE_WIDTH, scale=3)
    logits[0, [70, 4099]], logits[2, 4097] = 20, 300
    allowed = torch.rand(3, 4128) < torch.tensor([[0.5], [0.01], [0]])
    allowed[1, 4097] = False
    masks = (allowed.view(3, -1, 32).long() << torch.arange(32)).sum(2).int().to(DEVICE)
    rows = make_rows([FILTERS["top-k and top-p"]] * 4, masks, [0, -1, 1, 2])
    report = MaskReport(normal(4), integers([9] * 4))
    rows = replace(rows, penalties=penalties_for([2, 0, -1, -1], [-1] * 4), report=report)
    logits, rows = placed(kernels, logits, rows)
    kernels.sample(logits, rows)
    logprobs = logits.cpu().log_softmax(1)
    masses = [
        logprobs[row, allowed[mask, :TABLE_WIDTH]].logsumexp(0).item() for row, mask in ((0, 0), (2, 1))
    ]
    assert rows.report.allowed_logprobs.tolist() == pytest.approx(
        [masses[0], 0, masses[1], -torch.inf], abs=1e-4
    )
    assert rows.report.unmasked_ids.tolist() == [70, 0, 4097, logits[3].argmax()]


@pytest.mark.parametrize("written", ["raw", "allowed_logprobs", "unmasked_ids"])
def test_the_self_check_sees_what_a_sampler_writes_beside_its_tokens(written):
    def wrong(logits, rows):
        tokens = REFERENCE.sample(logits, rows)
        (vars(rows.penalties) | vars(rows.report))[written].add_(1)
        return tokens

    rows = make_rows([FILTERS["none"]] * 2, integers([[77]]), [0, -1])
    rows = replace(
        rows, penalties=penalties_for([2, -1], [0, -1]), report=MaskReport(normal(2), integers([0, 0]))
    )
    kernels = checked(replace(REFERENCE, sample=wrong))
    with kernels.checker.checking(), pytest.raises(KernelError, match="sample differs"):
        kernels.sample(normal(2, TABLE_WIDTH), rows)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_row_of_garbage_gives_ids_and_chances_in_range(kernels, fill):
    settings = [(1e-44, 5, 0.5, 0.5), (torch.nan, -1, torch.nan, 2.0), (0.5, 2, 0.9, 0.0), (0.5, 0, 0.1, 0.0)]
    logits = torch.full((len(settings), 100), fill, device=DEVICE)
    logits[:, 7] = -fill
    rows = make_rows(settings, integers([[-2] * 4]), [0, -1, 0, -1])
    logits, rows = placed(kernels, logits, replace(rows, report=MaskReport(normal(4), integers([0] * 4))))
    ids, chances = kernels.rank(logits, rows, MAX_WIDTH)
    for tokens in (ids, kernels.sample(logits, rows), rows.report.unmasked_ids):
        assert ((tokens >= 0) & (tokens < 100)).all()
    assert ((chances >= 0) & (chances <= 1)).all()


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_the_candidates_are_the_best_tokens_under_the_samples_noise(temperature):
    logits, rows = normal(6, 300, scale=2), make_rows([(temperature, 0, 1.0, 0.0)] * 6)
    keys = zip(rows.key_low.tolist(), rows.key_high.tolist(), rows.positions.tolist(), strict=True)
    noise = torch.stack([torch.from_numpy(gumbel_noise(*key, torch.arange(300).numpy())) for key in keys])
    best = (logits.cpu() + temperature * noise).topk(MAX_WIDTH).indices
    ids = REFERENCE.rank(logits, rows, MAX_WIDTH)[0].cpu()
    assert ids[:, 0].tolist() == best[:, 0].tolist()
    assert ids.sort().values.tolist() == best.sort().values.tolist()


def test_a_surer_drafter_gets_a_higher_chance():
    logits = torch.zeros(3, 300, device=DEVICE)
    logits[:, 4] = torch.tensor([0.1, 3, 12])
    unsure, middling, sure = (
        REFERENCE.rank(logits, make_rows([FILTERS["greedy"]] * 3), 1)[1].flatten().tolist()
    )
    assert unsure < 0.1 < middling < 0.99 < sure
