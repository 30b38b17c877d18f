"""`make gpu-check`, as far as it can be tried with no GPU."""

import os
import re
import subprocess
import sys
import time
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bench import gpu_check

from .support.processes import ROOT, run_python

#: What the Makefile asks for.
LISTED = ["numba", "numba-cuda", "torch", "pytest", "hypothesis", "mpmath", "ml_dtypes"]
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="it signals process groups")


def _unlisted_modules():
    """All that is installed, but for the listed packages and what they depend on."""
    wanted, allowed = list(LISTED), {"fastpe"}
    while wanted:
        name = canonicalize_name(wanted.pop())
        if name not in allowed and (found := next(iter(metadata.distributions(name=name)), None)):
            allowed.add(name)
            needs = map(Requirement, found.requires or ())
            wanted += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return [
        module
        for module, owners in metadata.packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners))
        and module not in ("tests", "bench", *sys.stdlib_module_names)
    ]


def _pytest(*arguments, hidden=(), before="", **settings):
    """What pytest prints in a new process, where it must succeed."""
    script = f"""
        import os, sys, pytest
        os.chdir({str(ROOT)!r})
        sys.modules.update(dict.fromkeys({list(hidden)}))
        {before}
        sys.exit(pytest.main({["-q", "-p", "no:cacheprovider", *map(str, arguments)]}))
    """
    return run_python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **settings)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_listed_packages_are_enough_to_collect_every_gpu_test(request):
    hidden = _unlisted_modules()
    assert "transformers" in hidden
    found = _pytest("-m", "gpu", "--collect-only", hidden=hidden)
    files = set(re.findall(r"^(\S+\.py)::", found, re.M))
    here = [each.nodeid for each in request.session.items if each.get_closest_marker("gpu")]
    assert files >= {"tests/test_contract.py", *(each.partition("::")[0] for each in here)}


@pytest.mark.slow
@pytest.mark.thorough
def test_a_missing_package_costs_only_the_gpu_test_that_needs_it():
    printed = _pytest(
        *("tests/test_rotary.py", "-m", "gpu", "-k", "node_tests_of_onnx", "-rs"),
        hidden=["onnx"],
        before="from fastpe._run import backends; backends.why_no_cuda = lambda: None",
    )
    assert "3 skipped" in printed and "No module named 'onnx" in printed


@pytest.mark.slow
@pytest.mark.thorough
def test_collecting_does_not_start_jax():
    texts = {path: path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py")}
    files = [path for path, text in texts.items() if re.search(r"^(import|from) jax", text, re.M)]
    # With no such platform, making an array raises.
    assert "test_jax.py::" in _pytest("--collect-only", *files, JAX_PLATFORMS="absent")


def test_the_limits_come_to_less_than_ten_minutes():
    limits = [gpu_check.NAMING_SECONDS, *(limit for limit, _ in gpu_check.stages(ROOT).values())]
    assert sum(limits) + len(limits) * gpu_check.GRACE_SECONDS < 600


@needs_posix
@pytest.mark.slow
def test_a_stage_out_of_time_may_report_and_is_then_killed(monkeypatch, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    script = f"import os, signal, time; pipe = os.open({str(pipe)!r}, os.O_WRONLY); "
    script += "signal.signal(2, lambda *_: (print('so far'), os.write(pipe, b'reported\\n'))); "
    script += "os.write(pipe, b'ready\\n'); [time.sleep(0.01) for _ in range(60000)]"
    told, wait = os.fdopen(os.open(pipe, os.O_RDWR)), subprocess.Popen.wait

    def out_of_time(process, limit=None):  # Each limit ends as soon as the stage has done its step.
        if limit is None:
            return wait(process)
        raise subprocess.TimeoutExpired(told.readline(), limit)

    monkeypatch.setattr(subprocess.Popen, "wait", out_of_time)
    assert gpu_check.run("tests", 3, [sys.executable, "-c", script]) == ("TIMED OUT", "so far")


def test_a_failed_stage_stops_no_other_and_leaves_them_its_time(monkeypatch, tmp_path):
    given = {}

    def run(name, limit, command):
        given[name] = limit
        return ("FAILED" if name == "tests" else "passed"), "cuda-card"

    monkeypatch.setattr(gpu_check, "run", run)
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--folder", str(tmp_path)])
    assert gpu_check.main() == 1
    written = (tmp_path / "cuda-card.md").read_text("utf-8")
    assert "| tests | FAILED |" in written and "| benchmark | passed |" in written
    limits = (limit for limit, _ in gpu_check.stages(tmp_path).values())
    assert given["benchmark"] == gpu_check.NAMING_SECONDS + sum(limits)


@needs_posix
def test_a_device_that_the_sanitizer_refuses_is_no_failure():
    refusal = [sys.executable, "-c", "raise SystemExit('========= Error: Device not supported')"]
    assert gpu_check.run("sanitizer", 60, refusal)[0] == "skipped"
    assert gpu_check.run("tests", 60, refusal)[0] == "FAILED"
