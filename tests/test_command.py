"""The `fastpe` command and the benchmark behind it."""

import itertools
import json
import sys

import pytest

import fastpe
from bench import suite
from bench.suite import SUITES
from fastpe._benchmark import catalog, machine, report, timing
from fastpe._benchmark.contest import Setting
from fastpe._cli import main

from .support.processes import ROOT, run_python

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
    peers = {"NumPy", "copy", "build-then-add", "onnxruntime"}
    assert set(result["contenders"]) == {"fastpe (NumPy)", *peers}
    assert result["contenders"]["fastpe (NumPy)"]["error"] < 3e-7


@pytest.mark.parametrize("out", [False, True])
@pytest.mark.parametrize("operation", catalog.built_in().operations)
def test_an_installed_package_times_every_operation(monkeypatch, operation, out):
    monkeypatch.setattr(catalog, "load", catalog.built_in)
    shape = (2, 3, 20, 8)[-len(catalog.load().operations[operation].shape) :]
    of_points = operation in ("gaussian", "nerf", "hash")
    setting = Setting(operation, (20, 3, 8) if of_points else shape, out=out)
    result = timing.measure(setting, rounds=1, only=["torch", "NumPy", "copy"])
    assert not result["skipped"] and {"fastpe", "fastpe (NumPy)", "copy"} <= set(
        result["contenders"]
    )
    assert result["bytes"] >= 2 * 4 * 20 * 8
    assert max(each["error"] or 0 for each in result["contenders"].values()) < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize("operation", suite.OPERATIONS)
def test_every_contender_agrees_with_the_oracle(operation, monkeypatch):
    monkeypatch.setitem(suite.models._SIZES, "num_hidden_layers", 1)
    if suite.OPERATIONS[operation].build.__module__ == suite.vision.__name__:
        pytest.importorskip("timm" if "timm" in operation else "diffusers")
    if operation == "train-transformer":  # On so few tokens, two masks would give other losses.
        monkeypatch.setattr(suite.dropout, "_RATE", 0.0)
    rank = len(suite.OPERATIONS[operation].shape)
    shape = (2, 3, 1 if operation.endswith("token") else 4, 8)[-rank:]
    result = timing.measure(Setting(operation, shape), rounds=1, only=["torch", "NumPy", "copy"])
    assert not result["skipped"]
    errors = {name: each["error"] for name, each in result["contenders"].items()}
    # Some cases have no torch, and its dropout draws another mask, which is not compared.
    assert max(errors["fastpe"], errors.get("torch") or 0) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("out", [False, True])
@pytest.mark.parametrize(("operation", "shape"), [("add", (2, 4, 8)), ("rotary", (2, 3, 4, 8))])
def test_onnxruntime_agrees_with_the_oracle(operation, shape, out):
    result = timing.measure(Setting(operation, shape, out=out), rounds=1, only=["onnxruntime"])
    assert result["contenders"]["onnxruntime"]["error"] < 1e-6


@pytest.mark.slow
@pytest.mark.thorough
def test_huge_pages_get_a_process_and_each_processor_a_file(tmp_path, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    monkeypatch.setattr(timing, "prepare", None)  # so that nothing can be measured in this one
    for name in ("Intel(R) Xeon(R) 8175M (skylake-avx512), 33 MiB cache", "AMD EPYC (znver4), 1 M"):
        monkeypatch.setattr(machine, "describe", lambda name=name: {"cpu": name})
        assert main([*QUICK, "--huge-pages", "--peer", "torch", "--json", str(tmp_path)]) == 0
    first, second = sorted(tmp_path.iterdir())
    assert first.name == "cpu-amd-epyc-znver4.json"
    assert second.name == "cpu-intel-xeon-8175m-skylake-avx512.json"
    assert json.loads(first.read_bytes())["results"][0]["label"].endswith("torch in huge pages")


def _suite(monkeypatch, tmp_path, error):
    """The exit status, and the stored shapes, of three cases whose second raises `error`."""

    def prepare(setting):
        if setting.shape[0] == 2:
            raise error
        return catalog.prepare(setting)

    monkeypatch.setattr(timing, "prepare", prepare)
    monkeypatch.setitem(SUITES, "cpu", [Setting("add", (n, 8, 16), out=True) for n in (1, 2, 3)])
    status = main(["bench", "--suite", "--op", "add", "--rounds", "1", "--json", str(tmp_path)])
    (path,) = tmp_path.iterdir()
    return status, [each["shape"][0] for each in report.load(path)["results"]]


@pytest.mark.parametrize(
    ("error", "expected", "said"),
    [
        (ModuleNotFoundError("no peer"), (0, [1, 3]), "skipped: ModuleNotFoundError: no peer"),
        (AttributeError("a fault"), (1, [1, 3]), "FAILED: AttributeError: a fault"),
        (KeyboardInterrupt(), (130, [1]), "[2/3]"),
    ],
    ids=["missing", "broken", "interrupted"],
)
def test_one_case_does_not_cost_a_suite_the_others(
    monkeypatch, tmp_path, capsys, error, expected, said
):
    assert _suite(monkeypatch, tmp_path, error) == expected
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("operation", "package"),
    [("llama-prefill", "transformers"), ("add-jax", "jax"), ("embed", "torch")],
)
def test_a_suite_with_nothing_to_measure_fails(monkeypatch, tmp_path, capsys, operation, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setitem(SUITES, "cpu", [Setting(operation, suite.OPERATIONS[operation].shape)])
    assert main(["bench", "--suite", "--json", str(tmp_path)]) == 1
    assert "skipped: ModuleNotFoundError: this benchmark needs" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_every_operation_is_in_the_report():
    assert {each.operation for each in SUITES["cpu"]} == set(suite.OPERATIONS)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(fastpe, "add_positional", lambda x, out: x)
    with pytest.raises(ArithmeticError, match="from the oracle"):
        timing.measure(Setting("add", (2, 8, 16), out=True))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench --op encode --shape 2,8,16", "encode needs one like (32768, 1024)"),
        ("bench --shape 99999,99999,9999", "at most 2**34"),
        ("bench --show absent.json", "absent.json"),
        ("plot table --length 10000000 -o a.png", "at most 2**20 positions"),
        ("plot waves --length 10000000 -o a.png", "at most 2**20 positions"),
        ("plot similarity --length 1000000 --dim 4096 -o a.png", "2**25 values"),
        ("plot error --dim 65536 -o a.png", "at most 16384"),
        ("plot table -o a.pgf", "not found"),
    ],
)
def test_errors_are_one_line(capsys, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # so that there is no TeX
    assert main(command.split()) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("fastpe: ") and message in last
    assert not list(tmp_path.iterdir())


def test_an_empty_axis_is_a_usage_error():
    with pytest.raises(SystemExit):
        main(["bench", "--shape", "2,0"])


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format": 1}', '{"format": 1, "results": [{}]}', '{"format": 2}']
)
def test_showing_what_is_no_report(capsys, tmp_path, content):
    (tmp_path / "report.json").write_text(content)
    assert main(["bench", "--show", str(tmp_path / "report.json")]) == 1
    assert "is not a benchmark report of format 1" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_as_windows_saves_it(capsys, tmp_path, encoding):
    text = (ROOT / "tests/data/release-0.1/benchmark.json").read_text("utf-8")
    (tmp_path / "report.json").write_text(text, encoding)
    assert main(["bench", "--show", str(tmp_path / "report.json")]) == 0
    assert "fastpe (NumPy)" in capsys.readouterr().out


def test_plot(tmp_path):
    assert main(["plot", "table", "-o", str(tmp_path / "table.png")]) == 0
    assert (tmp_path / "table.png").read_bytes().startswith(b"\x89PNG")


def test_slow_first_calls_do_not_shorten_a_contenders_samples():
    seconds = itertools.chain([0.03] * 8, itertools.repeat(2.0**-12))  # of one shared heap
    clocks = dict.fromkeys(("first", "second"), lambda count: next(seconds))
    assert timing._calls_per_sample(clocks, max_calls=1000) == {"first": 40, "second": 40}
