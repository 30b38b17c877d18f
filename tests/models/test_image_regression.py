"""Fourier features let an MLP fit a photograph."""

import pytest

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def example():
    from examples import image_regression

    return image_regression


@pytest.fixture(scope="module")
def results(example):
    return example.compare(example.photograph())


@pytest.mark.parametrize("mapping", ["NeRF encoding", "Gaussian features"])
def test_encodings_beat_no_mapping_by_several_db(results, mapping):
    assert results[mapping].psnr > results["no mapping"].psnr + 4


@pytest.mark.parametrize(
    ("flags", "name"), [([], "image-regression.jpg"), (["--output", "fit.png"], "fit.png")]
)
def test_writes_the_picture(example, results, monkeypatch, tmp_path, flags, name):
    from skimage.io import imread

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["image_regression.py", *flags])
    monkeypatch.setattr(example, "compare", lambda image: results)
    example.main()
    height, width, _ = imread(tmp_path / name).shape
    assert width > 3 * height
