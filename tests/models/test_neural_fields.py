"""A hash grid learns a photograph and a distance field sooner than the sinusoidal encodings."""

import pytest

pytestmark = pytest.mark.models


def test_the_example(monkeypatch, tmp_path, capsys):
    from examples import neural_fields

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["neural_fields.py"])
    neural_fields.main()
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:6]]
    for grid, *others in (errors[:3], errors[3:]):
        assert grid < min(others) and grid < 0.06
    assert (tmp_path / "neural-fields.png").stat().st_size > 10_000
