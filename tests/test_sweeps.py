"""The benchmark's sweeps of shapes, and its timing of first calls."""

import json
import sys

import pytest

from bench import page
from bench.suite import SUITES, SWEEPS
from fastpe._benchmark import report, timing
from fastpe._benchmark.contest import Setting
from fastpe._cli import main

MEASURED = {
    "sweeps": [
        {
            "name": "add",
            "peer": "torch",
            "targets": {"median": 1.0, "worst": 1.15},
            "ratios": {"add 1": 0.5, "add 2": 1.7, "add 3": 0.9},
        }
    ],
    "first_calls": {"add 1": 2.0, "add 2": 0.5},
}


@pytest.fixture
def tiny(monkeypatch):
    """Leaves two tiny shapes in each sweep, and one case in the suite."""
    for name, sweep in SWEEPS.items():
        first = sweep.settings[0]
        settings = [first._replace(shape=(1, 2, n, 16)[-len(first.shape) :]) for n in (3, 8)]
        monkeypatch.setitem(SWEEPS, name, sweep._replace(settings=settings))
    monkeypatch.setitem(SUITES, "cpu", [Setting("add", (2, 8, 16), out=True)])


def test_the_sweep_of_adds_has_the_same_shapes_in_every_python():
    first, *_, last = SWEEPS["add"].settings
    assert (first.shape, last.shape) == ((1, 3367, 512), (40, 27, 384))


@pytest.mark.slow
def test_a_sweep_runs_alone_and_is_shown_again(tiny, tmp_path, capsys):
    name, path = "add", str(tmp_path / "report.json")
    assert main(["bench", "--sweep", name, "--rounds", "1", "--json", path]) == 0
    assert "worst case" in capsys.readouterr().out
    stored = report.load(path)
    assert stored["results"] == []
    assert list(stored["sweeps"][0]["ratios"]) == [each.label for each in SWEEPS[name].settings]
    assert main(["bench", "--show", path]) == 0
    assert "worst case" in capsys.readouterr().out


def test_a_ratio_is_our_time_over_the_peers(monkeypatch):
    monkeypatch.setattr(timing, "measure", lambda *_: {"contenders": {"torch": {"speedup": 4}}})
    assert set(timing.sweep("add")["ratios"].values()) == {0.25}


@pytest.mark.parametrize("fails", [False, True])
def test_the_suite_stores_the_sweeps_even_if_start_up_fails(tiny, fails, monkeypatch, tmp_path):
    def first_calls(rounds):
        if fails:
            raise KeyboardInterrupt
        return MEASURED["first_calls"]

    monkeypatch.setattr(timing, "sweep", lambda *_: MEASURED["sweeps"][0])
    monkeypatch.setattr(timing, "startup", lambda rounds: {"import numba": 1.0})
    monkeypatch.setattr(timing, "first_calls", first_calls)
    path = str(tmp_path / "report.json")
    assert main(["bench", "--suite", "--peer", "torch", "--json", path]) == 130 * fails
    stored = report.load(path)
    assert (len(stored["results"]), len(stored["sweeps"])) == (1, len(SWEEPS))
    assert ("first_calls" in stored) != fails


@pytest.mark.slow
@pytest.mark.thorough
def test_first_calls_are_timed_in_a_new_process(monkeypatch):
    monkeypatch.setattr(timing, "FIRST_CALLS", [(1, 1, 16), (1, 2, 16)])
    assert [label.split()[0] for label in timing.first_calls(rounds=1)] == ["add", "add"]


def test_the_page_shows_sweeps_and_first_calls_if_the_report_has_them():
    reports = page.stored_reports()
    reports["cpu"] |= MEASURED
    text = page.fill(page.PAGES[-1].read_text("utf-8"), reports)
    assert "| add | 3 | fastpe's time ÷ torch's | 0.90 (1.00) | **1.70 (1.15)** | add 2 |" in text
    assert "| together | 2.5 s |" in text


@pytest.mark.parametrize("more", [{"sweeps": [{}]}, {"first_calls": [1]}])
def test_a_damaged_sweep_is_no_report(more, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps({"format": 1, "results": [], **more}))
    with pytest.raises(ValueError, match="is not a benchmark report"):
        report.load(tmp_path / "report.json")


@pytest.mark.parametrize("options", ["--sweep add --dtype bfloat16", "--startup --shape 2,8,16"])
def test_an_option_that_would_be_ignored_is_refused(options, capsys):
    assert main(["bench", *options.split()]) == 1
    assert "take only --rounds and --json" in capsys.readouterr().err


def test_a_sweep_without_pytorch_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench", "--sweep", "add"]) == 1
    assert "pip install torch" in capsys.readouterr().err
