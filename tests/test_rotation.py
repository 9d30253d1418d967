import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from lightning_rotreg import rotate_filters

METHODS = ["harmonic", "bilinear"]
angles = st.floats(-720, 720)
odd_sizes = st.sampled_from([3, 5, 7, 9, 15])


def matrix(size, angle):
    basis = torch.eye(size * size, dtype=torch.float64).view(-1, 1, size, size)
    return rotate_filters(basis, angle).flatten(1).T


def by_scipy(weight, angle):
    result = []
    for original in weight.numpy():
        turned = ndimage.rotate(original, angle, axes=(-2, -1), reshape=False, order=1, mode="nearest")
        result.append((turned - turned.mean()) / turned.std() * original.std() + original.mean())
    return torch.from_numpy(np.stack(result))


@given(st.integers(2, 9), angles)
def test_bilinear_is_scipy_plus_renormalization(size, angle):
    weight = torch.randn(3, 2, size, size, dtype=torch.float64)
    torch.testing.assert_close(rotate_filters(weight, angle, method="bilinear"), by_scipy(weight, angle))


def test_bilinear_finds_the_filters_of_a_grouped_transposed_conv():
    weight = torch.randn(4, 3, 3, 3, dtype=torch.float64)
    expected = torch.cat([by_scipy(group.transpose(0, 1), 25).transpose(0, 1) for group in weight.chunk(2)])
    torch.testing.assert_close(rotate_filters(weight, 25, method="bilinear", groups=2, transposed=True), expected)


@pytest.mark.parametrize("value", [0.0, 0.3, -1e4])
@pytest.mark.parametrize("method", METHODS)
def test_constant_filters_stay_constant_with_tame_gradients(method, value):
    weight = torch.full((2, 3, 3, 3), value, requires_grad=True)
    turned = rotate_filters(weight, 33, method=method)
    torch.testing.assert_close(turned, weight)
    (turned * torch.randn_like(turned)).sum().backward()
    assert 0 < weight.grad.abs().max() < 10


def test_a_filter_that_interpolation_cancels_stays_finite():
    weight = torch.tensor([[[[1.0, -1], [-1, 1]]]], requires_grad=True)
    turned = rotate_filters(weight, 45, method="bilinear")
    turned[0, 0, 0, 0].backward()
    assert turned.abs().max() < 1e-5
    assert weight.grad.abs().max() < 10


@given(st.integers(2, 16), angles)
def test_harmonic_is_orthogonal_and_fixes_constants(size, angle):
    turn = matrix(size, angle)
    torch.testing.assert_close(turn @ turn.T, torch.eye(size * size, dtype=torch.float64))
    torch.testing.assert_close(turn.sum(1), torch.ones(size * size, dtype=torch.float64))


@given(odd_sizes, angles, angles)
def test_harmonic_rotations_of_odd_sizes_compose(size, first, second):
    torch.testing.assert_close(matrix(size, first) @ matrix(size, second), matrix(size, first + second))


@given(st.integers(2, 8), st.integers(-32, 32))
def test_a_quarter_turn_more_is_rot90_even_at_45_degrees(size, sixteenths):
    weight = torch.randn(2, 1, size, size, dtype=torch.float64)
    angle = 22.5 * sixteenths
    torch.testing.assert_close(rotate_filters(weight, angle + 90), rotate_filters(weight, angle).rot90(1, (-2, -1)))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6, 7])
@pytest.mark.parametrize("angle", [-100, 20, 45, 135, 250])
def test_harmonic_equals_a_dense_construction_by_scipy(size, angle):
    count, grid = size * size, np.arange(size) - (size - 1) / 2
    derivative = np.array([[(-1.0) ** (i - j) / (i - j) if i != j else 0 for j in range(size)] for i in range(size)])
    centre = np.eye(count) - 1 / count
    generator = centre @ (np.kron(derivative, np.diag(grid)) - np.kron(np.diag(grid), derivative)) @ centre
    quarter = np.stack([np.rot90(tap.reshape(size, size)).ravel() for tap in np.eye(count)], 1)
    expected = np.zeros((count, count), complex)
    for residue in range(4):
        space = scipy.linalg.null_space(quarter - 1j**residue * np.eye(count))
        values, vectors = np.linalg.eigh(-1j * space.conj().T @ generator @ space)
        for value, vector in zip(values, (space @ vectors).T, strict=True):
            frequency = min(range(residue - 40, 40, 4), key=lambda m: abs(m - value))
            tie = residue == 2 and abs(value) < 1e-8
            factor = (-1.0) ** ((angle + 45) // 90) if tie else np.exp(1j * frequency * np.radians(angle))
            expected += factor * np.outer(vector, vector.conj())
    np.testing.assert_allclose(matrix(size, angle), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("size", "angle", "first_row"),
    [
        (2, 45, [0.35355339, 0.85355339, 0.14644661, -0.35355339]),
        (3, 45, [0.13214887, 0.72140452, 0.13214887, -0.25]),
        (3, 10, [0.93773292, 0.21757679, -0.12264846, -0.17798267]),
        (4, 45, [-0.41005741, 0.58513432, 0.46099639, -0.04971259]),
        (5, 22.5, [0.26080988, 0.57929022, 0.04436704, -0.08910688]),
        (7, 30, [-0.19642471, 0.05125421, 0.31175123, -0.02220798]),
        (16, 45, [-0.24121327, 0.06124926, -0.07471261, 0.06177118]),
    ],
)
def test_checkpoints_meet_the_same_matrices_everywhere(size, angle, first_row):
    np.testing.assert_allclose(matrix(size, angle)[0, : len(first_row)], first_row, atol=1e-7)


def test_harmonic_turns_a_smooth_filter_as_geometry_says():
    y, x = torch.meshgrid(*2 * [torch.arange(-4.0, 5)], indexing="ij")
    blob, angle = torch.exp(-(x**2 + y**2) / 4), torch.tensor(30.0).deg2rad()
    expected = (x * angle.cos() - y * angle.sin()) * blob
    torch.testing.assert_close(rotate_filters(x * blob, 30), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("quarters", [-1, 0, 1, 2, 5])
def test_quarter_turns_are_exact(method, size, quarters):
    weight = torch.randn(3, 2, size, size)
    turned = rotate_filters(weight, 90 * quarters, method=method)
    assert torch.equal(turned, weight.rot90(quarters, (-2, -1)))
    assert turned.data_ptr() != weight.data_ptr()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("angle", [0, 90, 31])
def test_flip_mirrors_before_turning(method, angle):
    weight = torch.randn(3, 2, 4, 4)
    expected = rotate_filters(weight.flip(-1), angle, method=method)
    torch.testing.assert_close(rotate_filters(weight, angle, method=method, flip=True), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [2, 3, 5])
def test_gradcheck(method, size):
    weight = torch.randn(2, 2, size, size, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda w: rotate_filters(w, 37, method=method), weight)
    assert torch.autograd.gradgradcheck(lambda w: rotate_filters(w, 37, method=method), weight)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_float32_weights_match_float64_in_value_and_gradient(method, layout):
    narrow = torch.randn(128, 100, 3, 3).add(0.5).contiguous(memory_format=layout).requires_grad_()
    wide = narrow.detach().double().contiguous().requires_grad_()
    upstream = torch.randn(narrow.shape)
    results = [rotate_filters(weight, 20, method=method) for weight in (narrow, wide)]
    for result in results:
        (result * upstream).sum().backward()
    assert results[0].is_contiguous(memory_format=layout)
    torch.testing.assert_close(results[0], results[1].float())
    torch.testing.assert_close(narrow.grad, wide.grad.float())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(method, dtype):
    weight = torch.randn(4, 2, 3, 3).to(dtype)
    assert torch.equal(
        rotate_filters(weight, 20, method=method), rotate_filters(weight.float(), 20, method=method).to(dtype)
    )


def test_autocast_does_not_lower_the_precision():
    weight = torch.randn(4, 2, 3, 3)
    with torch.autocast("cpu"):
        turned = rotate_filters(weight, 20)
    assert torch.equal(turned, rotate_filters(weight, 20))


@pytest.mark.parametrize("plane", [(-3, -2), (-1, -3), (-1, -2)])
def test_volumes_turn_in_the_chosen_plane(plane):
    weight = torch.randn(2, 2, 3, 3, 3)
    torch.testing.assert_close(rotate_filters(weight, 90 - 1e-6, plane=plane), weight.rot90(1, plane))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"angle": float("nan")}, "angle must be a finite number"),
        ({"method": "cubic"}, "'harmonic', 'bilinear', got 'cubic'"),
        ({"weight": torch.zeros(2, 2, 1, 7)}, "Only square kernels"),
        ({"weight": torch.zeros(2, 2, 3, 3, dtype=torch.int8)}, "float tensor"),
        ({"weight": torch.zeros(1, 1, 65, 65)}, "from 1 to 64"),
        ({"plane": (2, 3)}, "plane must be"),
        ({"groups": 3}, "does not divide"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rotate_filters(**{"weight": torch.zeros(2, 2, 3, 3), "angle": 10, **arguments})
