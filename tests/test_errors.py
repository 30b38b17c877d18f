"""Bad input is refused before anything is written, with a message that names it."""

import numpy as np
import pytest
import torch

import fastpe
from fastpe import Grid, Rotary, Sinusoidal

from .support.cases import Case
from .support.processes import run_python

X = np.zeros((4, 8, 6), "f4")
IDS, POINTS, WEIGHTS = np.zeros((4, 8), "i8"), X[..., :2].copy(), np.ones((3, 2))
ADD, ROTATE, FOURIER = "add_positional", "apply_rotary", "fourier_features"

BAD_CALLS = [
    (ADD, [X.astype("i8")], {}, TypeError, "int64.*fastpe.embed"),
    (ADD, [X.astype("c8")], {}, TypeError, "complex64"),
    (ADD, ["text"], {}, TypeError, "is a builtins.str"),
    (ADD, [None], {}, TypeError, "x is None"),
    (ADD, [X[0, 0]], {}, ValueError, r"\(6,\).*two axes"),
    (ADD, [X, "wisper"], {}, ValueError, "'wisper'.*'whisper'"),
    (ADD, [X, 3], {}, TypeError, "encoding must be"),
    (ADD, [X, Rotary()], {}, TypeError, "apply_rotary"),
    (ADD, [X, Sinusoidal(freq_shift=3)], {}, ValueError, "freq_shift is 3.0.*less than 3"),
    (ADD, [X, np.zeros((9, 5))], {}, ValueError, r"\(9, 5\).*\(positions, 6\)"),
    (ADD, [X, np.zeros((2, 9, 6))], {}, ValueError, "must be a matrix"),
    (ADD, [X, np.zeros((9, 6), "i4")], {}, TypeError, "encoding has dtype int32"),
    (ADD, [X, np.zeros((9, 6))], {"offset": 2}, IndexError, "position 9 .* 0 to 8"),
    (ADD, [X, np.zeros((9, 6))], {"offset": [0, 0, -1, 0]}, IndexError, "position -1"),
    (ADD, [X, np.zeros((9, 6))], {"positions": np.zeros(8)}, TypeError, "integers to look up"),
    (ADD, [X], {"seq_axis": -1}, ValueError, "seq_axis is -1.*channels"),
    (ADD, [X], {"seq_axis": 3}, ValueError, "seq_axis is 3"),
    (ADD, [X], {"seq_axis": 1.0}, TypeError, "seq_axis must be an int"),
    (ADD, [X], {"offset": 2**40 + 1}, ValueError, r"offset is 1099511627777.*2\*\*40"),
    (ADD, [X], {"offset": np.array(-(2**41))}, ValueError, r"2\*\*40"),
    (ADD, [X], {"offset": 0.5}, TypeError, "pass real numbers as positions"),
    (ADD, [X], {"offset": True}, TypeError, "offset must be"),
    (ADD, [X], {"offset": np.zeros(4)}, TypeError, "offset has dtype float64"),
    (ADD, [X], {"offset": np.zeros(8, "i8")}, ValueError, r"\(8,\).*\(4,\), one per batch row"),
    (ADD, [X], {"scale": np.nan}, ValueError, "scale is nan"),
    (ADD, [X], {"scale": np.array(np.inf)}, ValueError, "scale is inf"),
    (ADD, [X], {"scale": np.array(True)}, TypeError, "scale has dtype bool"),
    (ADD, [X], {"scale": np.ones(1)}, TypeError, "scale must be a Python number"),
    (ADD, [X], {"positions": np.zeros((4, 9))}, ValueError, r"needs \(8,\), \(1, 8\) or \(4, 8\)$"),
    (ADD, [X], {"positions": np.zeros((4, 1))}, ValueError, "positions has shape"),
    (ADD, [X], {"positions": np.zeros(4)}, ValueError, "positions has shape"),
    (ADD, [X[None, None]], {"positions": IDS[:1]}, ValueError, "positions has shape"),
    (ADD, [X], {"positions": np.zeros(8, bool)}, TypeError, "positions has dtype bool"),
    (ADD, [X], {"mask": np.ones(8)}, TypeError, "mask has dtype float64"),
    (ADD, [X], {"mask": np.ones((8, 4), bool)}, ValueError, "mask has shape"),
    (ADD, [X, Grid((3, 3))], {}, ValueError, "9 tokens along seq_axis"),
    (ADD, [X, Grid((4, 8), prefix=1)], {}, ValueError, "33 tokens"),
    (ADD, [X, Grid((4, 8), widths=(2, 2))], {}, ValueError, "add up to the width, 6"),
    (ADD, [X, Grid((4, 8))], {"offset": 1}, ValueError, "Grid takes none"),
    (ADD, [X, Grid((4, 8))], {"positions": IDS}, ValueError, r"\(4, 8, 2\)"),
    (ADD, [np.zeros((1, 65537), "f4")], {}, ValueError, "65537.*65536"),
    ("concat_positional", [X, 0], {}, ValueError, "dim is 0"),
    ("concat_positional", [X, 2.0], {}, TypeError, "dim must be an int"),
    ("embed", [X[..., 0], X[0]], {}, TypeError, "ids has dtype float32"),
    ("embed", [IDS, X], {}, ValueError, "weight has shape"),
    ("embed", [IDS + 8, X[0]], {}, IndexError, "id 8 is outside weight"),
    ("encode", [-1, 6], {}, ValueError, "positions is -1"),
    ("encode", [4, 6], {"dtype": "int32"}, TypeError, "dtype is int32"),
    (ROTATE, [X[..., :5]], {}, ValueError, r"odd width needs Rotary\(dim=4\)"),
    (ROTATE, [X, Rotary(dim=8)], {}, ValueError, "dim is 8, wider than x"),
    (ROTATE, [X, "halves"], {}, TypeError, "rotary must be"),
    (FOURIER, [X, WEIGHTS], {}, ValueError, r"\(3, 2\).*\(frequencies, 6\)"),
    (FOURIER, [POINTS.astype("i4"), WEIGHTS], {}, TypeError, "points has dtype int32"),
    (FOURIER, [POINTS, WEIGHTS], {"dim": 7}, ValueError, "dim is 7.*1 to 6"),
    (FOURIER, [POINTS, WEIGHTS], {"phase": np.ones(6)}, ValueError, "phase has shape"),
    (FOURIER, [POINTS, WEIGHTS], {"layout": "pairs"}, ValueError, "'halves', 'interleaved'"),
    (FOURIER, [POINTS, WEIGHTS], {"amplitude": np.inf}, ValueError, "amplitude is inf"),
    ("nerf_features", [POINTS, 0], {}, ValueError, "levels is 0"),
    ("nerf_features", [POINTS, 2], {"convention": "mip"}, ValueError, "'nerfstudio'"),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "error", "message"), BAD_CALLS)
def test_a_bad_call(name, args, kwargs, error, message):
    fastpe.add_positional(X), fastpe.add_positional(X, seq_axis=1)  # shortcuts must check no less
    out = np.full_like(X, 7)
    for function, more in (
        (getattr(fastpe, name), {"out": out}),
        (getattr(fastpe.reference, name), {}),
    ):
        with pytest.raises(error, match=message):
            function(*args, **kwargs, **more)
    with pytest.raises(error, match=message):
        getattr(fastpe, name)(*args, **kwargs)
    assert (out == 7).all()


@pytest.mark.parametrize(("name", "args", "kwargs", "error", "message"), BAD_CALLS)
@pytest.mark.parametrize("how", ["portable on NumPy", "tensors", "portable on tensors"])
def test_a_bad_call_on_every_backend(everywhere, how, name, args, kwargs, error, message):
    case = Case(name, args, kwargs)
    if how == "portable on tensors":
        everywhere()
    if how == "portable on NumPy":
        case = case._replace(kwargs=kwargs | {"backend": "portable"})
    else:
        case = case.map(torch.tensor)
    with pytest.raises(error, match=message):
        getattr(fastpe, name)(*case.args, **case.kwargs)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Sinusoidal(base=0), ValueError, "base is 0"),
        (lambda: Sinusoidal(amplitude=np.nan), ValueError, "amplitude is nan"),
        (lambda: Sinusoidal(layout="split"), ValueError, "'interleaved', 'halves'"),
        (lambda: Sinusoidal(start=0.5), TypeError, "start must be an int"),
        (lambda: Sinusoidal(cos_first="no"), TypeError, "True or False"),
        (lambda: fastpe.encode(2, 8, Sinusoidal(base=1e-300)), ValueError, "too high to reduce"),
        (lambda: Grid(4), TypeError, "shape must be a sequence"),
        (lambda: Grid((4, 0)), ValueError, "shape is 0"),
        (lambda: Grid((4, 4), order=(0, 0)), ValueError, "each of 0..1 once"),
        (lambda: Grid((4, 4), step=(1, 2, 3)), ValueError, "2 entries"),
        (lambda: Rotary.axial([10**9]), ValueError, "1000000000, but at most 65536"),
        (lambda: Rotary.axial([60000] * 60000), ValueError, "at most 65536"),
        (lambda: Rotary(frequencies=range(10**9)), ValueError, "1000000000 entries"),
        (lambda: Grid(range(1, 10**9)), ValueError, "entries, but at most"),
        (
            lambda: Rotary.from_config({"model_type": "pixtral", "head_dim": 10**9}),
            ValueError,
            "at most 65536",
        ),
        (
            lambda: fastpe.fourier_features(POINTS, np.broadcast_to(1.0, (10**9, 2)), dim=2),
            ValueError,
            r"at most 2\*\*24 rows",
        ),
        (lambda: Rotary(dim=5), ValueError, "must be even"),
        (
            lambda: Rotary(scaling={"rope_type": "ntk-by-parts"}),
            ValueError,
            "'ntk-by-parts'.*'yarn'",
        ),
        (
            lambda: Rotary(scaling={"rope_type": "llama3", "factor": 8}),
            ValueError,
            "low_freq_factor",
        ),
        (lambda: Rotary(scaling={"factor": 8}), ValueError, r"\['factor'\].*'default'"),
        (lambda: fastpe.gaussian_weights(2, 4, -1, seed=0), ValueError, "sigma is -1"),
        (lambda: fastpe.gaussian_weights(2, 4, 1, seed=None), TypeError, "seed must be an int"),
        (lambda: fastpe.padded_positions([0.0]), TypeError, "mask has dtype float64"),
        (lambda: fastpe.packed_positions([3, 5]), ValueError, "start at 0"),
        (lambda: fastpe.packed_positions([0, 5, 3]), ValueError, "never decrease"),
        (lambda: fastpe.packed_positions([0, 5], 4), ValueError, "total is 4"),
        (lambda: fastpe.set_num_threads(0), ValueError, "n is 0"),
        (
            lambda: fastpe.add_positional(X, backend="gpu"),
            ValueError,
            "'cpu', 'cuda', 'portable', 'reference'",
        ),
        (lambda: fastpe.add_positional(np.ma.zeros((2, 2))), TypeError, "masked array"),
        (lambda: fastpe.add_positional(torch.eye(2).to_sparse()), TypeError, "sparse"),
        (lambda: fastpe.add_positional(torch.nested.nested_tensor([X[0]])), TypeError, "nested"),
    ],
)
def test_a_bad_value(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_bad_out():
    wide = np.zeros((4, 9, 6), "f4")
    x, frozen = wide[:, :8], np.broadcast_to(X, X.shape)
    repeating = np.lib.stride_tricks.as_strided(X, X.shape, (0, 24, 4))
    for out, error, message in (
        (X[:2], ValueError, r"out has shape \(2, 8, 6\)"),
        (X.astype("f8"), ValueError, "dtype float64"),
        (frozen, ValueError, "read-only"),
        (repeating, ValueError, "elements share memory"),
        (wide[:, 1:], ValueError, "out overlaps x"),
        (x[::-1], ValueError, "out overlaps x"),
        (torch.zeros(X.shape), ValueError, "same library"),
        (X.tolist(), TypeError, "out must be an array"),
    ):
        with pytest.raises(error, match=message):
            fastpe.add_positional(x, out=out)
    with pytest.raises(ValueError, match="out overlaps encoding"):
        fastpe.add_positional(x, x[0], out=x)
    with pytest.raises(ValueError, match="out overlaps weight"):
        fastpe.embed(IDS[0], x[0], out=x[0])
    assert not wide.any() and not X.any()


def test_a_bad_out_of_tensors(tensor_backend):
    wide, other = torch.zeros(4, 9, 6), torch.zeros(X.shape)
    x = wide[:, :8]
    with torch.inference_mode():
        frozen = torch.zeros(X.shape)
    for out, error, message in (
        (other[:2], ValueError, r"out has shape \(2, 8, 6\)"),
        (other.double(), ValueError, "dtype float64"),
        (other[:1].expand(X.shape), ValueError, "elements share memory"),
        (wide[:, 1:], ValueError, "out overlaps x"),
        (X, ValueError, "out is a"),
        (frozen, RuntimeError, "out is an inference tensor"),
    ):
        with pytest.raises(error, match=message):
            fastpe.add_positional(x, out=out)
    with pytest.raises(ValueError, match="out overlaps encoding"):
        fastpe.add_positional(x, x[0], out=x)
    q, k = torch.zeros(2, *X.shape)
    for out in ((other, other), (other, other[:]), (k, other), (other, q), (k, q)):
        with pytest.raises(ValueError, match=r"out\[.\] overlaps"):
            fastpe.apply_rotary_qk(q, k, offset=1, out=out)
    assert not any(each.any() for each in (wide, other, frozen, q, k))
    fastpe.apply_rotary_qk(q, k, out=(q, k))  # Two views of one storage are apart.


@pytest.mark.slow
def test_one_out_for_q_and_k_inside_compile():
    def rotate(q, out):
        return fastpe.apply_rotary_qk(q, -q, out=(out, out))

    with pytest.raises(ValueError, match="overlaps"):
        torch.compile(rotate, backend="eager")(torch.ones(2, 4), torch.ones(2, 4))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("freed", ["ids", "weight", "encoding", "positions", "scale", "out"])
def test_a_tensor_whose_storage_was_freed(tensor_backend, mode, freed):
    def arguments():
        ids, rows = torch.zeros(2, 3, dtype=torch.long), torch.zeros(6, 4)
        tensors = {"ids": ids, "weight": rows, "encoding": rows, "positions": ids[0]}
        tensors |= {"scale": torch.ones(()), "out": torch.zeros(2, 3, 4)}
        return {name: torch.stack([each, each])[1] for name, each in tensors.items()}

    with mode():
        fastpe.embed(**arguments())  # The recording that this leaves must not serve the next call.
        given = arguments()
        given[freed].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match=f"{freed} has shape .* storage has been freed"):
            fastpe.embed(**given)


@pytest.mark.parametrize("shrunk", ["x", "out"])
@pytest.mark.parametrize("size", [64, 4 * (3 * 4096 - 1)])
def test_a_tensor_whose_storage_has_shrunk(tensor_backend, device, shrunk, size):
    def arguments():  # These views start part of the way into their storage.
        return {name: torch.zeros(3, 64, 64, device=device)[1:].mT for name in ("x", "out")}

    fastpe.add_positional(**arguments())
    given = arguments()
    given[shrunk].untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match=f"{shrunk} has shape .* shrunk to {size} bytes"):
        fastpe.add_positional(**given)


@pytest.mark.parametrize("backend", [None, "portable", "reference"])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("eps", lambda x, **how: fastpe.apply_rotary(x, norm=fastpe.RMSNorm(1e-46), **how)),
        ("eps", lambda x, **how: fastpe.apply_rotary(x, norm=fastpe.RMSNorm(1e-40), **how)),
        ("eps", lambda x, **how: fastpe.apply_rotary(x, norm=fastpe.RMSNorm(1e39), **how)),
        (
            "weight_offset",
            lambda x, **how: fastpe.apply_rotary(x, norm=fastpe.RMSNorm(1, 1e39), **how),
        ),
        ("scale", lambda x, **how: fastpe.add_positional(x, scale=-1e39, **how)),
        ("scale", lambda x, **how: fastpe.add_positional(x, scale=np.array(1e39), **how)),
        ("amplitude", lambda x, **how: fastpe.apply_rotary(x, Rotary(amplitude=1e39), **how)),
        ("amplitude", lambda x, **how: fastpe.add_positional(x, Sinusoidal(amplitude=1e39), **how)),
        ("amplitude", lambda x, **how: fastpe.fourier_features(x, x, amplitude=1e39, **how)),
    ],
)
def test_a_number_that_float32_cannot_hold(name, call, backend):
    assert np.isfinite(call(np.zeros((2, 4)), backend="reference")).all()
    with pytest.raises(ValueError, match=f"{name} is .* computed in float32"):
        call(np.zeros((2, 4), "f4"), backend=backend)


def test_freed_storage_on_every_other_way_in():
    x, ids = torch.zeros(2, 4, requires_grad=True), torch.zeros(2, dtype=torch.long)
    program = torch.export.export(fastpe.nn.PositionalEncoding(), (x,)).module()
    result = fastpe.apply_rotary(x, positions=ids)
    for call in (fastpe.add_positional, program, torch.inference_mode()(program)):
        call(x)
    x.untyped_storage().resize_(0), ids.untyped_storage().resize_(0)
    for call in (
        lambda: fastpe.add_positional(x),
        lambda: program(x),
        lambda: torch.inference_mode()(program)(x),
        lambda: fastpe.reference.add_positional(x),
        lambda: fastpe.padded_positions(ids),
        lambda: result.sum().backward(),
    ):
        with pytest.raises(RuntimeError, match="storage has been freed"):
            call()


@pytest.mark.thorough
def test_an_impossible_size_fails_before_its_ids_are_read():
    script = """
        import numpy, pytest, torch, fastpe
        weight, rows = numpy.zeros((3, 4096), "f4"), numpy.zeros(10**6, int)
        repeated = numpy.broadcast_to(rows[:10], (10**10, 10))
        windows = numpy.lib.stride_tricks.sliding_window_view(rows, 500000)
        for ids in (repeated, windows):
            for embed in (fastpe.embed, fastpe.reference.embed):
                with pytest.raises(MemoryError):
                    embed(ids, weight)
        for backend in (None, "portable", "reference"):
            with pytest.raises((MemoryError, RuntimeError), match="allocate"):
                ids = torch.zeros(10, dtype=torch.long).expand(10**10, 10)
                fastpe.embed(ids, torch.from_numpy(weight), backend=backend)
        print(fastpe.embed(repeated, weight[:, :0]).shape)
    """
    assert run_python(script, timeout=120) == "(10000000000, 10, 0)"


def test_a_missing_backend_is_never_replaced_silently():
    if "cuda" in fastpe.available_backends():
        pytest.skip("this machine has a GPU")
    with pytest.raises(fastpe.BackendError, match=r"cannot run: .*install"):
        fastpe.add_positional(X, backend="cuda")
