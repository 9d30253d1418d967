"""The k² x k² matrices that turn a k x k kernel, in float64: ``turned.ravel() = matrix @ kernel.ravel()``.

NumPy builds them, so that no grad mode, autocast or default device of the caller's can reach them.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Method = Literal["harmonic", "bilinear"]
Matrix = NDArray[np.float64]

# A matrix has size**4 entries: 134 MB here.
MAX_KERNEL_SIZE = 64


def rotation_matrix(size: int, angle: float, method: str, flip: bool = False) -> Matrix:
    """Mirror left to right if ``flip``, then turn by ``angle`` degrees."""
    # Whole quarter turns stay a permutation, so they are exact and settle the even sizes' tie at 45 degrees.
    quarters, shifted = divmod(angle + 45, 90)
    rest = math.radians(shifted - 45)
    matrix = METHODS[method](size, rest) if rest else np.eye(size * size)
    matrix = matrix[_quarter_turn(size, int(quarters) % 4)]
    return matrix[:, _taps(size)[:, ::-1].ravel()] if flip else matrix


def _taps(size: int) -> NDArray[np.intp]:
    return np.arange(size * size).reshape(size, size)


@lru_cache(maxsize=256)
def _quarter_turn(size: int, quarters: int) -> NDArray[np.intp]:
    return np.rot90(_taps(size), quarters).ravel()


def _bilinear(size: int, radians: float) -> Matrix:
    centre = (size - 1) / 2
    grid = np.arange(size) - centre
    y, x = grid[:, None], grid[None, :]
    cos, sin = math.cos(radians), math.sin(radians)
    # Clipping repeats the edge values.
    sources = np.clip([cos * y + sin * x, cos * x - sin * y], -centre, centre).reshape(2, -1, 1)
    rows, columns = np.maximum(1 - np.abs(sources - grid), 0)
    matrix: Matrix = (rows[:, :, None] * columns[:, None, :]).reshape(size * size, size * size)
    return matrix


def _harmonic(size: int, radians: float) -> Matrix:
    vectors, frequencies = _harmonics(size)
    moved = vectors * (2 * np.exp(1j * frequencies * radians) - 2)
    # Read as reals, the product below is Re(moved @ vectors*): each harmonic and its conjugate at once.
    matrix: Matrix = np.eye(size * size) + moved.view(np.float64) @ vectors.view(np.float64).T
    return matrix


@lru_cache(maxsize=MAX_KERNEL_SIZE)
def _harmonics(size: int) -> tuple[NDArray[np.complex128], Matrix]:
    """The circular harmonics of the tap grid that have a positive frequency, as columns, and those frequencies."""
    count = size * size
    grid = np.arange(size) - (size - 1) / 2
    offset = np.subtract.outer(np.arange(size), np.arange(size))
    derivative = np.divide((-1.0) ** offset, offset, out=np.zeros((size, size)), where=offset != 0)
    generator = np.kron(derivative, np.diag(grid)) - np.kron(np.diag(grid), derivative)
    generator -= generator.mean(0, keepdims=True)
    generator -= generator.mean(1, keepdims=True)

    # One tap from each orbit of the quarter turn. The centre tap of an odd size is an orbit by itself.
    corner = _taps(size)[: size // 2, : (size + 1) // 2].ravel()
    vectors, frequencies = [], []
    for residue in range(4):
        basis = np.zeros((count, len(corner)), np.complex128)
        for quarters in range(4):
            basis[_quarter_turn(size, quarters)[corner], np.arange(len(corner))] = 1j ** (residue * quarters) / 2
        if residue == 0 and size % 2:
            basis = np.column_stack([basis, np.arange(count) == count // 2])
        values, mixes = np.linalg.eigh(-1j * basis.conj().T @ generator @ basis)
        rounded = residue + 4 * np.round((values - residue) / 4)
        # A zero lies midway between -2 and 2. Those vectors move at whole quarter turns only.
        keep = (rounded > 0) & (np.abs(values) > 1e-8)
        vectors.append(basis @ mixes[:, keep])
        frequencies.append(rounded[keep])
    return np.ascontiguousarray(np.hstack(vectors)), np.concatenate(frequencies)


METHODS: dict[str, Callable[[int, float], Matrix]] = {"harmonic": _harmonic, "bilinear": _bilinear}
