"""The hash grid: against tiny-cuda-nn's own results, and its three kernels against each other."""

import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpe
from fastpe import HashGrid
from fastpe._call import arguments, operations
from fastpe._run.pipeline import execute
from fastpe_kernels.cpu import threads

from .support.cases import GRID, assert_meets_contract, assert_same_bits
from .support.marks import thorough_unless, thorough_when
from .support.places import NumPy

#: These come from tiny-cuda-nn's kernels, as the file's "about" says.
THEIRS = json.loads((Path(__file__).parent / "data/tiny-cuda-nn.json").read_text("utf-8"))["grids"]
FIELDS = ("source", "params", "positions")


def derivative(place, field, grid, **arrays):
    """Differentiate `sum(source * features)` by one input, with the kernel for that."""
    moved = {name: place.put(each) for name, each in arrays.items()}
    request = arguments.hashed(moved.pop("positions"), grid, **moved)
    return place.get(execute(operations.hash_derivative(request, field)))


def inputs(grid, *tokens, dtype="f4"):
    rng = np.random.default_rng(0)
    shapes = {"source": (*tokens, grid.out_dim), "params": grid.size}
    arrays = {name: rng.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items()}
    return arrays | {"positions": rng.uniform(-0.2, 1.2, (*tokens, grid.in_dim)).astype(dtype)}


@pytest.mark.parametrize("index", range(len(THEIRS)))
@thorough_when(lambda given: given["index"] > 1 and given["place"] != "numpy")
def test_tiny_cuda_nns_results(place, index):
    theirs = THEIRS[index]
    grid = HashGrid.from_config(theirs["in_dim"], theirs["config"])
    assert grid.size == theirs["params"]
    assert_array_equal([each.scale for each in grid._levels], np.float32(theirs["scales"]))
    params = np.resize(((np.arange(2003) * 7919 % 2003 - 1001) / 1024).astype("f4"), grid.size)
    points, features = np.float32(theirs["points"]), np.float32(theirs["features"])
    assert_array_equal(place.call(fastpe.hash_features, points, params, grid), features)
    assert_allclose(fastpe.reference.hash_features(points, params, grid), features, 0, 2e-7)
    if index < 2:
        arrays = {"positions": points, "params": params, "source": np.ones_like(features)}
        slopes = np.array(theirs["points_gradient"])
        found = derivative(place, "positions", grid, **arrays)
        assert_allclose(found, slopes, 0, 3e-7 * abs(slopes).max())


def test_the_default_grid_is_instant_ngps():
    grid, theirs = HashGrid(), HashGrid.from_config(3, THEIRS[0]["config"])
    assert (grid.size, grid.out_dim, grid._levels) == (12_196_240, 32, theirs._levels)
    assert pickle.loads(pickle.dumps(grid)) == grid != theirs


@pytest.mark.parametrize("in_dim", [1, 2, 3, 4])
@pytest.mark.parametrize("features", [1, 2, 4, 8])
@pytest.mark.parametrize("interpolation", ["linear", "smoothstep"])
@thorough_unless(["numpy", 1, 8], ["ptx", 2, "smoothstep", 4], ["ptx", 1, 8, "linear"])
def test_each_gradient_kernel_against_differences_of_the_oracle(
    place, in_dim, features, interpolation
):
    grid = HashGrid(in_dim, 3, features, 20, 2, growth=3.3, interpolation=interpolation)
    given, rng = inputs(grid, 3, 23, dtype="f8"), np.random.default_rng(1)
    given["level_weights"] = np.array([0.5, -2, 1])
    steps = {name: rng.uniform(-1, 1, given[name].shape) for name in FIELDS}
    direction = rng.uniform(-1, 1, given["positions"].shape)

    def total(field, step, along=0.0):
        moved = given | {field: given[field] + step * steps[field]}
        points, weights = moved["positions"] + along * direction, moved["level_weights"]
        found = fastpe.reference.hash_features(points, moved["params"], grid, level_weights=weights)
        return (found * moved["source"]).sum()

    h = 2e-6
    for field in FIELDS:
        first = (total(field, h) - total(field, -h)) / (2 * h)
        second = (
            sum(a * b * total(field, a * h, b * h) for a in (1, -1) for b in (1, -1)) / (2 * h) ** 2
        )
        for more, expected, error in (({}, first, 1e-6), ({"direction": direction}, second, 5e-3)):
            found = derivative(place, field, grid, **given, **more)
            assert (found * steps[field]).sum() == pytest.approx(expected, 1e-6, error)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@thorough_unless(["numpy", "bfloat16"], ["ptx", "float16"])
def test_a_16_bit_gradient_is_summed_in_float32(place, dtype):
    points, gradient = np.zeros((3000, 3), "f4"), np.ones((3000, GRID.out_dim), dtype)
    found = derivative(place, "params", GRID, positions=points, source=gradient)
    assert found.dtype == np.float32 and set(found) >= {0, 3000 / 8}
    assert found.sum() == 3000 * GRID.out_dim


def test_no_point_reaches_outside_the_table_or_spoils_a_gradient_kernel(place):
    """The emulator checks every address, and so does compute-sanitizer."""
    given = inputs(GRID, 40)
    huge = [1e5, -1e5, 2.0**31 / 2, -(2.0**31) / 2, 3e9, -3e9, 1e30, -1e30, 1e-45]
    given["positions"][:9, 0] = given["positions"][9:18, 2] = huge
    points, params = given["positions"], given["params"]
    exact = fastpe.reference.hash_features(points, params, GRID)
    for backend in [None] + ["portable"] * isinstance(place, NumPy):
        found = place.call(fastpe.hash_features, points[:18], params, GRID, backend=backend)
        assert_meets_contract(found, exact[:18], 40 if backend else 5 / 3)

    clean = {name: each if name == "params" else each[:36] for name, each in given.items()}
    given["positions"][36:, 1] = np.nan, np.inf, -np.inf, np.nan
    given["source"][36:] = np.nan
    assert np.isnan(derivative(place, "source", GRID, **given)[36:]).all()
    assert not derivative(place, "positions", GRID, **given)[36:].any()
    for field in FIELDS:
        found, expected = (derivative(place, field, GRID, **each) for each in (given, clean))
        assert_allclose(found[: len(expected)], expected, 1e-5, 1e-5, equal_nan=False)


@pytest.mark.parametrize("tokens", [(2, 3, 2, 3, 5), (4, 19), (0, 3)])
def test_a_gradient_kernel_takes_any_strides(place, tokens):
    given = inputs(GRID, *tokens)
    spaced = {name: np.zeros([2 * n + 1 for n in a.shape], "f4") for name, a in given.items()}
    spaced = {name: a[(slice(1, None, 2),) * a.ndim] for name, a in spaced.items()}
    for name, each in given.items():
        spaced[name][...] = each
    spaced["params"] = given["params"]
    for field in FIELDS:
        found, expected = (derivative(place, field, GRID, **each) for each in (spaced, given))
        assert_allclose(found, expected, 0, 1e-5)
    assert all(tokens) or not derivative(place, "params", GRID, **given).any()


@pytest.mark.parametrize(("table_size", "partial_rows"), [(256, 1), (256, 4), (2**19, 1)])
def test_the_same_bits_at_any_number_of_threads(monkeypatch, table_size, partial_rows):
    """With more threads than levels, several of them share a large level's rows."""
    grid, results = dataclasses.replace(GRID, table_size=table_size, finest_resolution=300), []
    given = inputs(grid, 160_001) | {"partial_rows": partial_rows}
    monkeypatch.setattr(threads, "_FRESH_SECONDS", 0)
    for count in (1, 2, 3, 9):
        monkeypatch.setattr(threads, "_chosen", count)
        results.append([derivative(NumPy(), field, grid, **given) for field in FIELDS])
    for found in results[1:]:
        for got, expected in zip(found, results[0], strict=True):
            assert_same_bits(got, expected)
    assert results[0][1].sum(dtype="f8") == pytest.approx(given["source"].sum(dtype="f8"), abs=0.05)


def test_a_length_from_a_machine_that_rounded_otherwise():
    grid, lengths = HashGrid(growth=32 ** (1 / 15)), {10_523_376, 10_492_048}
    (other,) = lengths - {grid.size}
    with pytest.raises(ValueError, match="rounded") as raised:
        fastpe.hash_features(np.zeros((1, 3)), np.empty(other, "f2"), grid)
    resolutions = json.loads(f"[{str(raised.value).split('resolutions=(')[1].partition(')')[0]}]")
    assert dataclasses.replace(grid, resolutions=resolutions).size == other
    assert (resolutions[3], resolutions[6]) == ((33, 65) if other == max(lengths) else (32, 64))
    with pytest.raises(ValueError, match=r"params has shape \(7,\), but .* needs \(\d+,\)$"):
        fastpe.hash_features(np.zeros((1, 3)), np.zeros(7), grid)


def test_a_configs_defaults_and_spellings():
    assert HashGrid.from_config(3, {"otype": "hashgrid"}) == HashGrid(growth=2)
    config = {"otype": "GRID", "n_features": 8, "interpolation": "smoothSTEP"}
    assert HashGrid.from_config(2, config) == HashGrid(2, 4, growth=2, interpolation="smoothstep")
    dense = HashGrid.from_config(2, {"otype": "DenseGrid", "n_levels": 5})
    assert dense.table_size is None and dense._levels[-1].scale == pytest.approx(255)


POINTS, PARAMS = np.zeros((2, 3)), np.zeros(GRID.size)
REFUSED = {
    "in_dim is 5": lambda: HashGrid(5),
    "features is 3": lambda: HashGrid(features=3),
    "levels is 0": lambda: HashGrid(levels=0),
    "pass only one": lambda: HashGrid(growth=2, finest_resolution=512),
    "interpolation is 'cubic'": lambda: HashGrid(interpolation="cubic"),
    "fewer than 2\\*\\*31 can be indexed": lambda: HashGrid(table_size=None),
    "level 27 would have a resolution of 2.15e": lambda: HashGrid(levels=32, growth=2),
    "level 1 would have a resolution of": lambda: HashGrid(growth=1e300),
    "level 1 would have a resolution of 0": lambda: HashGrid(growth=1e-300),
    "only corrects its rounding": lambda: HashGrid(levels=2, resolutions=(16, 32)),
    "needs 16 entries": lambda: HashGrid(resolutions=(16,)),
    "has 'log2_hash_map_size'": lambda: HashGrid.from_config(3, {"log2_hash_map_size": 9}),
    "'otype' is 'TiledGrid'": lambda: HashGrid.from_config(3, {"otype": "TiledGrid"}),
    "'type' is 'Tiled'": lambda: HashGrid.from_config(3, {"type": "Tiled"}),
    "'hash' is 'Prime'": lambda: HashGrid.from_config(3, {"hash": "Prime"}),
    "'interpolation' is 'Nearest'": lambda: HashGrid.from_config(3, {"interpolation": "Nearest"}),
    "place of n_levels": lambda: HashGrid.from_config(3, {"n_features": 4, "n_levels": 2}),
    "call HashGrid.from_config": lambda: fastpe.hash_features(POINTS, PARAMS, {}),
    r"points has shape \(3, 2\), but needs": lambda: fastpe.hash_features(POINTS.T, PARAMS, GRID),
    "points has dtype int64": lambda: fastpe.hash_features(POINTS.astype("i8"), PARAMS, GRID),
    "params is None": lambda: fastpe.hash_features(POINTS, None, GRID),
    "params has shape": lambda: fastpe.hash_features(POINTS, PARAMS.reshape(-1, 2), GRID),
    "one for each level": lambda: fastpe.hash_features(POINTS, PARAMS, GRID, level_weights=[1.0]),
}


@pytest.mark.parametrize("words", REFUSED)
def test_bad_input_is_refused_with_its_cause(words):
    with pytest.raises((ValueError, TypeError), match=words):
        REFUSED[words]()
