"""The plots draw the right numbers, and the command writes them to a file."""

import argparse
import sys

import matplotlib
import mpmath
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import fastpe
from fastpe import analysis, reference
from fastpe._cli import plot as plot_command
from fastpe.analysis import _error
from fastpe.encodings import _PRESETS as PRESETS

KINDS = ["table", "waves", "similarity", "error"]


@pytest.fixture
def ax():
    return Figure().subplots()


def command(*words):
    parser = argparse.ArgumentParser()
    plot_command.add_arguments(parser)
    return plot_command.run(parser.parse_args([str(word) for word in words]))


@pytest.mark.parametrize("kind", KINDS)
def test_draws_on_the_given_axes_or_on_new_ones(kind, ax):
    matplotlib.use("Agg")
    from matplotlib import pyplot

    plot, before = getattr(analysis, f"plot_{kind}"), pyplot.get_fignums()
    assert plot(8, 4, ax=ax) is ax
    assert pyplot.get_fignums() == before
    new = plot(8, 4)
    pyplot.close(new.figure)
    assert new is not ax and new.has_data()
    assert new.get_title() and new.get_xlabel() and new.get_ylabel()


@pytest.mark.parametrize("encoding", ["musicgen", np.linspace(-3, 1, 70).reshape(10, 7)])
def test_table_is_centred_on_zero(encoding, ax):
    (image,) = analysis.plot_table(10, 7, encoding, ax=ax).images
    expected = reference.encode(10, 7, encoding)
    np.testing.assert_allclose(image.get_array(), expected, 0, 3e-7)
    assert image.get_clim() == pytest.approx((-abs(expected).max(), abs(expected).max()))


def test_waves_are_the_chosen_channels(ax):
    lines = analysis.plot_waves(20, 9, "musicgen", channels=[1, 5, 8], ax=ax).lines
    drawn = np.transpose([line.get_ydata() for line in lines])
    np.testing.assert_allclose(drawn, reference.encode(20, 9, "musicgen")[:, [1, 5, 8]], 0, 3e-7)
    labels = [line.get_label() for line in lines]
    assert labels == ["1: cos of pair 1", "5: sin of pair 1", "8: no pair"]
    assert lines[0].get_color() == lines[1].get_color() != lines[2].get_color()


@pytest.mark.parametrize(("dim", "count"), [(1, 1), (2, 2), (64, 4)])
def test_default_waves_suit_any_width(dim, count, ax):
    assert len(analysis.plot_waves(8, dim, ax=ax).lines) == count


def test_similarity_is_a_row_of_the_matrix(ax):
    word = np.arange(6.0)
    analysis.plot_similarity(12, encoding="whisper", embedding=word, origin=3, ax=ax)
    for line, combine in zip(ax.lines, ("add", "concat"), strict=True):
        expected = analysis.position_similarity(word, 12, "whisper", combine=combine)[3]
        np.testing.assert_allclose(line.get_ydata(), expected, 0, 1e-14)


def test_error_agrees_with_exact_arithmetic(ax):
    usual, ours = analysis.plot_error(2**24, 8, ax=ax).lines
    assert ours.get_xdata()[-1] == 2**24 - 1
    assert ours.get_ydata().max() <= 3e-7 and usual.get_ydata()[-1] > 1e-2
    rows = np.arange(2**24 - 16, 2**24)
    with mpmath.workdps(40):
        angles = [int(p) * mpmath.mpf(10) ** -k for p in rows for k in range(4)]
        exact = np.reshape([float(f(a)) for a in angles for f in (mpmath.sin, mpmath.cos)], (16, 8))
    tables = _error.usual_table(rows, 8, fastpe.Sinusoidal()), fastpe.encode(rows, 8)
    for line, table in zip((usual, ours), tables, strict=True):
        assert line.get_ydata()[-1] == pytest.approx(abs(table - exact).max(), rel=0, abs=4e-12)


@pytest.mark.parametrize("encoding", [*PRESETS.values(), fastpe.Sinusoidal(amplitude=0.5)])
@pytest.mark.parametrize("dim", [2, 3, 16, 17])
def test_the_usual_table_is_the_same_encoding(encoding, dim):
    table = _error.usual_table(np.arange(4), dim, encoding)
    assert table.dtype == np.float32
    np.testing.assert_allclose(table, reference.encode(4, dim, encoding), 0, 1e-6)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("table", {"length": 0}, ValueError, "length is 0"),
        ("table", {"encoding": "unknown"}, ValueError, "'vaswani'"),
        ("waves", {"dim": 8, "channels": [8]}, ValueError, r"channels is \[8\].*0\.\.7"),
        ("waves", {"channels": []}, ValueError, "one or more"),
        ("waves", {"channels": 3}, TypeError, "channels must be a sequence"),
        ("similarity", {"length": 4, "origin": 4}, ValueError, "origin is 4"),
        ("similarity", {"dim": 4, "embedding": np.ones(6)}, ValueError, "dim is 4.*width 6"),
        ("error", {"length": 2**32 + 1}, ValueError, r"at most 2\*\*32"),
    ],
)
def test_bad_input_draws_nothing(kind, options, error, message, ax):
    with pytest.raises(error, match=message):
        getattr(analysis, f"plot_{kind}")(**options, ax=ax)
    assert not ax.has_data()


def test_missing_matplotlib_names_the_extra(monkeypatch, tmp_path):
    for name in ("matplotlib", "matplotlib.pyplot", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"pip install matplotlib"):
        analysis.plot_table(4, 4)
    with pytest.raises(ImportError, match=r"pip install matplotlib"):
        command("table", "-o", tmp_path / "table.png")


@pytest.mark.parametrize("kind", KINDS)
def test_command_writes_a_picture(kind, tmp_path):
    path = tmp_path / "plot.png"
    assert command(kind, "-o", path, "--length", 20, "--dim", 8, "--dpi", 40) == 0
    pixels = imread(path)[..., :3]
    assert pixels.shape == (160, 320, 3)
    assert np.ptp(pixels, axis=-1).max() > 0.3  # colour, which empty axes lack


def test_command_passes_its_flags_on(tmp_path):
    path = tmp_path / "plot.svg"
    command("waves", "-o", path, "--dim", 8, "--encoding", "marian", "--channels", 1, 6)
    assert "6: cos of pair 2" in path.read_text()


@pytest.mark.parametrize(
    ("name", "flags", "error", "message"),
    [
        ("plot", [], ValueError, r"must end in one of .*\.png"),
        ("plot.png", ["--channels", 1], ValueError, "--channels belongs to the waves plot"),
        ("plot.png", ["--dpi", 0], ValueError, "--dpi is 0"),
        ("plot.png", ["--dim", 0], ValueError, "dim is 0"),
        ("plot.png", ["--encoding", "unknown"], ValueError, "'whisper'"),
        ("missing/plot.png", [], OSError, "missing"),
    ],
)
def test_command_refuses(name, flags, error, message, tmp_path):
    with pytest.raises(error, match=message):
        command("table", "-o", tmp_path / name, *flags)
    assert not list(tmp_path.iterdir())
