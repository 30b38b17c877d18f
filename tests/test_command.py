"""The `fastpe` command and the benchmark behind it."""

import json

import pytest

import fastpe
from fastpe._benchmark import contests, timing
from fastpe._benchmark.settings import SUITES, Setting
from fastpe._cli import main

from .support.processes import run_python

QUICK = ["bench", "--shape", "2,8,16", "--rounds", "2"]


def test_info_says_why_a_backend_is_missing(capsys):
    assert main(["info"]) == 0
    lines = {line[:13].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert lines["backends"] == ", ".join(fastpe.available_backends())
    assert lines["threads"] == str(fastpe.get_num_threads())
    assert lines["cuda"].startswith("unavailable: ") == ("cuda" not in lines["backends"])


def test_bench_prints_a_table_and_stores_it(capsys, tmp_path):
    assert main([*QUICK, "--out", "--json", str(tmp_path / "report.json")]) == 0
    printed = capsys.readouterr()
    assert "[1/1] add" in printed.err
    assert all(word in printed.out for word in ("GB/s", "time/copy", "error", "torch", "NumPy"))
    assert main(["bench", "--show", str(tmp_path / "report.json")]) == 0
    assert capsys.readouterr().out.splitlines()[0] == printed.out.splitlines()[0]


def test_json_on_stdout_with_numpy_alone():
    script = f"""
        import runpy, sys
        sys.modules["torch"] = None
        sys.argv[1:] = {[*QUICK, "--json"]}
        runpy.run_module("fastpe", run_name="__main__")
    """
    (result,) = json.loads(run_python(script))["results"]
    assert set(result["contenders"]) == {"fastpe (NumPy)", "NumPy", "copy", "build-then-add"}
    assert result["contenders"]["fastpe (NumPy)"]["error"] < 3e-7


@pytest.mark.slow
@pytest.mark.parametrize("operation", contests.OPERATIONS)
def test_every_contender_agrees_with_the_oracle(operation):
    rank = len(contests.OPERATIONS[operation].shape)
    shape = (2, 3, 1 if operation.endswith("token") else 4, 8)[-rank:]
    result = timing.measure(Setting(operation, shape), rounds=1, only=["torch", "NumPy", "copy"])
    assert not result["skipped"]
    checked = {"fastpe"} if operation == "compiled-token" else {"fastpe", "torch"}
    assert max(result["contenders"][name]["error"] for name in checked) < 1e-3


def test_every_operation_is_in_the_report():
    assert {each.operation for each in SUITES["cpu"]} == set(contests.OPERATIONS)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(fastpe, "add_positional", lambda x, out: x)
    with pytest.raises(ArithmeticError, match="from the oracle"):
        timing.measure(Setting("add", (2, 8, 16), out=True))


def test_errors_are_one_line(capsys, tmp_path):
    assert main(["bench", "--op", "encode", "--shape", "2,8,16"]) == 1
    assert "encode needs one like (32768, 1024)" in capsys.readouterr().err
    assert main(["bench", "--show", str(tmp_path / "absent.json")]) == 1
    with pytest.raises(SystemExit):
        main(["bench", "--shape", "2,0"])


def test_plot(tmp_path):
    assert main(["plot", "table", "-o", str(tmp_path / "table.png")]) == 0
    assert (tmp_path / "table.png").read_bytes().startswith(b"\x89PNG")
