"""Shift matrices, similarity between positions, and identifying stored tables."""

import dataclasses
import math
import subprocess
import sys

import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch

import fastpe
from fastpe import Sinusoidal, reference
from fastpe.analysis import identify, position_similarity, shift_matrix
from fastpe.encodings import _PRESETS as PRESETS

from .support.marks import thorough_when

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
UNUSUAL = Sinusoidal(300.0, "interleaved", True, 0.5, -2.0, 11)


def test_import_needs_neither_matplotlib_nor_torch():
    code = (
        "import sys, fastpe.analysis, fastpe._cli;"
        "assert not {'matplotlib', 'torch', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("encoding", [None, *PRESETS, UNUSUAL])
@pytest.mark.parametrize("k", [0, 5, -17, 0.25])
def test_shift_matrix_moves_every_position(encoding, k):
    positions = np.array([-3, 0, 1, 2.5, 40])
    for dim in (2, 16):
        before, after = (reference.encode(p, dim, encoding) for p in (positions, positions + k))
        np.testing.assert_allclose(before @ shift_matrix(k, dim, encoding).T, after, 0, 1e-13)


@pytest.mark.parametrize("encoding", ["whisper", "stable-diffusion", UNUSUAL])
@pytest.mark.parametrize("dim", [1, 3, 9])
def test_shift_matrix_of_a_width_that_ends_in_zero(encoding, dim):
    matrix, table = shift_matrix(4, dim, encoding), reference.encode(10, dim, encoding)
    np.testing.assert_allclose(table[:-4] @ matrix.T, table[4:], 0, 1e-14)
    np.testing.assert_allclose(matrix @ shift_matrix(-4, dim, encoding), np.eye(dim), 0, 4e-15)


@pytest.mark.parametrize("k", [10**9 + 7, -(2**40), 1e12])
def test_shift_matrix_keeps_its_accuracy_far_away(k):
    matrix = shift_matrix(k, 8)
    with mpmath.workdps(50):
        angles = [int(k) * mpmath.mpf(10) ** -pair for pair in range(4)]
        sines = [float(mpmath.sin(angle)) for angle in angles]
    np.testing.assert_allclose(np.diag(matrix, 1)[::2], sines, 0, 2e-15 + 2e-19 * abs(k))
    before, after = fastpe.encode([3, 3 + int(k)], 8, dtype="float64")
    np.testing.assert_allclose(matrix @ before, after, 0, 6e-15)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, 7), ValueError, "dim is 7.*sine without its cosine.*even dim"),
        ((1, 7, "marian"), ValueError, "sine without its cosine"),
        ((1, 7, Sinusoidal(cos_first=True)), ValueError, "cosine without its sine"),
        ((1, 0), ValueError, "dim is 0"),
        ((math.nan, 4), ValueError, "k is nan"),
        ((2**63, 4), ValueError, "k is 9223372036854775808"),
        (("1", 4), TypeError, "k must be"),
        ((1, 4, "unknown"), ValueError, "'vaswani'"),
        ((1, 4, fastpe.Grid((2, 2))), TypeError, "must be a Sinusoidal"),
    ],
)
def test_shift_matrix_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        shift_matrix(*arguments)


@pytest.mark.parametrize("combine", ["add", "concat"])
@pytest.mark.parametrize("positions", [4, [7, -2, 7], np.array([0.5, 3.25])])
@pytest.mark.parametrize("encoding", [None, UNUSUAL])
@thorough_when(lambda given: given["encoding"] and not isinstance(given["positions"], np.ndarray))
def test_similarity_is_the_cosine_of_each_pair(combine, positions, encoding):
    word = np.random.default_rng(0).normal(size=9)
    codes = reference.encode(positions, 9, encoding)
    vectors = [word + code if combine == "add" else np.r_[word, code] for code in codes]
    expected = [[a @ b / math.sqrt((a @ a) * (b @ b)) for a in vectors] for b in vectors]
    found = position_similarity(word, positions, encoding, combine=combine)
    np.testing.assert_allclose(found, expected, 0, 1e-14)


def test_only_appending_depends_on_distance_alone():
    word = np.random.default_rng(1).normal(size=16)
    added, appended = (position_similarity(word, 30, combine=how) for how in ("add", "concat"))
    assert np.ptp(np.diag(appended, 5)) < 1e-14
    assert np.ptp(np.diag(added, 5)) > 1e-2


def test_similarity_takes_tensors_and_learned_tables():
    word = torch.tensor([1.0, 0.0], dtype=torch.bfloat16, requires_grad=True)
    table = torch.nn.Parameter(torch.tensor([[0.0, 0.0], [-1.0, 3.0], [-2.0, 0.0]]))
    found = position_similarity(word, torch.arange(3), table)
    np.testing.assert_array_equal(found, [[1, 0, -1], [0, 1, 0], [-1, 0, 1]])


@pytest.mark.filterwarnings("error")
def test_similarity_of_nothing():
    assert position_similarity([1, 2], 0).shape == (0, 0)
    found = position_similarity([0, -1], 2)  # cancels PE(0)
    np.testing.assert_array_equal(np.isnan(found), [[True, True], [True, False]])


@pytest.mark.parametrize(
    ("embedding", "positions", "combine", "error", "message"),
    [
        (np.ones((2, 4)), 3, "add", ValueError, r"embedding has shape \(2, 4\)"),
        ([], 3, "add", ValueError, r"embedding has shape \(0,\)"),
        (np.ones(4, complex), 3, "add", TypeError, "embedding has dtype complex128"),
        (np.ones(4), [[1]], "add", ValueError, r"positions has shape \(1, 1\)"),
        (np.ones(4), -1, "add", ValueError, "positions is -1"),
        (np.ones(4), 3, "sum", ValueError, "combine is 'sum'.*'concat'"),
    ],
)
def test_similarity_refuses(embedding, positions, combine, error, message):
    with pytest.raises(error, match=message):
        position_similarity(embedding, positions, combine=combine)


def float32_table(length, dim, base, span, start=0):
    """Sines and then cosines, the way that model code computes them."""
    frequencies = torch.exp(torch.arange(dim // 2) * (-math.log(base) / span))
    angles = torch.arange(start, start + length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("dim", [32, 33])
def test_identify_presets(name, dim, dtype):
    assert identify(reference.encode(40, dim, name).astype(dtype)) == PRESETS[name]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_identify_recovers_every_field(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    encoding = Sinusoidal(
        base=pick(0.5, 100, 2500, 10000, 500000),
        layout=pick("interleaved", "halves"),
        cos_first=pick(False, True),
        freq_shift=pick(None, 1),
        amplitude=pick(1, 0.02, -1, 16),
        start=pick(0, 1, 2, -7, 4096, 50000),
    )
    table = reference.encode(pick(64, 300), pick(33, 64, 127), encoding).astype(pick(*DTYPES))
    if pick(False, True):
        table[pick(0, 1)] = 0
    assert identify(table) == encoding


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("base", "shift", "start"), [(10000, None, 0), (5000, 1, 3)])
def test_identify_allows_for_float32_angles(dtype, base, shift, start):
    table = float32_table(8192, 48, base, 24 - (shift or 0), start)
    expected = Sinusoidal(base, "halves", freq_shift=shift, start=start)
    assert np.abs(table.numpy() - reference.encode(8192, 48, expected)).max() > 1e-4
    assert identify(torch.nn.Parameter(table.to(dtype))) == expected


def test_identify_sees_rounding_that_the_dtype_hides():
    table = float32_table(200, 64, 700, 32)
    for rounded in (table.half().float(), table.half().bfloat16().double()):
        assert identify(rounded) == Sinusoidal(700, "halves")
    below_float16_range = table.half().float() / 1024
    assert identify(below_float16_range).base == 700


def test_identify_values_that_are_not_round():
    encoding = Sinusoidal(base=1000 * math.pi, amplitude=math.sqrt(2 / 96))
    found = identify(reference.encode(500, 96, encoding))
    assert found.base == pytest.approx(encoding.base, rel=1e-5)
    assert found.amplitude == pytest.approx(encoding.amplitude, rel=1e-6)
    assert dataclasses.replace(found, base=encoding.base, amplitude=encoding.amplitude) == encoding


def test_identify_spells_an_unusual_freq_shift_with_another_base():
    table = reference.encode(100, 32, UNUSUAL)
    np.testing.assert_allclose(reference.encode(100, 32, identify(table)), table, 0, 1e-4)


def test_identify_singleton_axes_and_lists():
    table = reference.encode(20, 8)
    table.flags.writeable = False
    for form in (table[None], table[:, None], table.tolist(), table.astype(">f4")):
        assert identify(form) == Sinusoidal()


def test_identify_reports_the_position_of_row_zero():
    table = float32_table(100, 32, 10000, 15)
    table[1] = 0  # fairseq's padding row; its first token reads row 2
    assert identify(table) == PRESETS["tensor2tensor"]
    assert identify(table[2:]) == PRESETS["fairseq"]


def altered(index, value):
    table = reference.encode(700, 33)
    table[index] = value
    return table


NOISE = np.random.default_rng(0).normal(size=(700, 33))
FREQUENCIES = np.r_[1, np.random.default_rng(0).random(15)][:, None]
OTHERS = {
    "learned": NOISE,
    "fine-tuned": reference.encode(700, 33) + 1e-4 * NOISE,
    "fine-tuned, 16-bit": (reference.encode(700, 33) + 2e-3 * NOISE).astype(np.float16),
    "one value changed": altered((698, 20), 0.5),
    "lone column changed": altered((slice(None), -1), 0.5),
    "two zero rows": altered([0, 1], 0),
    "nan": altered((5, 5), np.nan),
    "infinity": altered((5, 5), np.inf),
    "zeros": np.zeros((9, 8)),
    "ones": np.ones((9, 8)),
    "reversed": reference.encode(50, 16)[:, ::-1],
    "every other position": reference.encode(50, 16)[::2],
    "half positions": reference.encode(np.arange(50) + 0.5, 16),
    "grid": reference.encode(64, 32, fastpe.Grid((8, 8))),
    "no ladder": reference.fourier_features(np.arange(50.0)[:, None], FREQUENCIES),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", OTHERS)
def test_identify_rejects(name):
    assert identify(OTHERS[name]) is None


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        (np.ones(8), ValueError, r"table has shape \(8,\), but must be \(S, D\)"),
        (np.ones((2, 8, 8)), ValueError, r"table has shape \(2, 8, 8\)"),
        (np.ones((2, 8)), ValueError, "at least 3 positions"),
        (np.ones((8, 3)), ValueError, "4 channels"),
        (np.ones((8, 8), bool), TypeError, "table has dtype bool"),
        ("whisper", TypeError, "table is a builtins.str"),
    ],
)
def test_identify_refuses(table, error, message):
    with pytest.raises(error, match=message):
        identify(table)
