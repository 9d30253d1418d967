import pytest
import torch
from helpers import orthogonalize_by_loop
from hypothesis import given
from hypothesis import strategies as st

from lightning_rotreg import orthogonalize_, screening


@given(st.integers(2, 9), st.integers(1, 3), st.floats(0, 2), st.integers(0, 999))
def test_equals_the_formula(filters, channels, step, seed):
    weight = torch.randn(filters, channels, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    expected = orthogonalize_by_loop(weight.clone(), step)
    assert orthogonalize_(weight, step) is weight
    torch.testing.assert_close(weight, expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_pairs_stay_inside_a_group_and_one_filter_moves(transposed):
    filters = torch.randn(2, 4, 3, 3, 3)
    filters[0, 0] = filters[1, 0] = 1.2 * filters[1, 0]  # The longest projection of all, but across groups.
    filters[1, 2] = 0.9 * filters[1, 1] + 0.1 * filters[1, 2]
    expected = torch.stack([filters[0], orthogonalize_by_loop(filters[1].clone(), 0.5)])
    pack = (lambda f: f.transpose(1, 2).flatten(0, 1).clone()) if transposed else (lambda f: f.flatten(0, 1).clone())
    torch.testing.assert_close(orthogonalize_(pack(filters), 0.5, groups=2, transposed=transposed), pack(expected))


def test_channels_last_parameters_are_really_edited():
    weight = torch.nn.Parameter(torch.randn(6, 4, 3, 3).contiguous(memory_format=torch.channels_last))
    expected = orthogonalize_by_loop(weight.detach().clone(), 0.3)
    torch.testing.assert_close(orthogonalize_(weight, 0.3), expected)


def test_zero_filters_take_no_part():
    weight = torch.randn(5, 2, 3, 3)
    weight[[0, 3]] = 0
    torch.testing.assert_close(orthogonalize_(weight.clone(), 1), orthogonalize_by_loop(weight, 1))
    assert not orthogonalize_(torch.zeros(4, 2, 3, 3), 1).any()


def test_depthwise_filters_have_no_pairs():
    weight = torch.randn(4, 1, 3, 3)
    assert torch.equal(orthogonalize_(weight.clone(), 1, groups=4), weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_does_not_overflow(dtype):
    weight = (200 * torch.randn(6, 4, 3, 3)).to(dtype)
    expected = orthogonalize_by_loop(weight.double(), 1)
    torch.testing.assert_close(orthogonalize_(weight, 1).double(), expected, atol=2, rtol=0.01)


@pytest.mark.parametrize("kind", ["random", "uneven norms", "near tie", "zero rows", "all alike", "tiny"])
@pytest.mark.parametrize("seed", range(4))
def test_screening_picks_the_exact_pair(kind, seed, monkeypatch):
    monkeypatch.setattr(screening, "_cpu_has_bfloat16", lambda: True)
    torch.manual_seed(seed)
    weight = torch.randn(200, 576)
    if kind == "uneven norms":
        weight *= torch.rand(200, 1) * 3
    elif kind == "near tie":  # Twenty pairs that bfloat16 cannot tell apart.
        weight = torch.nn.functional.normalize(weight)
        weight[100:120] = weight[:20] * (1 + 2e-5 * torch.randperm(20)[:, None])
    elif kind == "zero rows":
        weight[::3] = 0
    elif kind == "all alike":
        weight = weight[0] + 0.01 * weight
    elif kind == "tiny":
        weight *= 1e-15
    exact = weight.double()
    lengths = (exact @ exact.T / exact.norm(dim=1)).nan_to_num().abs().fill_diagonal_(0)
    moved = (orthogonalize_(weight.clone(), 0.5) != weight).any(1).nonzero()
    assert moved.tolist() == [[int(lengths.argmax()) // 200]]
    if kind == "random":
        assert len(screening.contenders(weight[None])) < 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"step": -1}, "at least 0"), ({"groups": 3}, "does not divide"), ({"weight": torch.ones(4)}, "filters on one")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        orthogonalize_(**{"weight": torch.ones(4, 2), "step": 0.1, **arguments})
