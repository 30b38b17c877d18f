"""The examples in the manual and in docstrings run, and the manual is whole and current."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fastpe
from bench import page

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
PAGES["results"] = ROOT / "bench/results/README.md"
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
MODULES = [each.name for each in pkgutil.walk_packages(fastpe.__path__, "fastpe.")]
DOCUMENTED = [
    name
    for name in MODULES
    if ">>>" in Path(importlib.util.find_spec(name).origin).read_text("utf-8")
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if "```python" in text])
def test_a_pages_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {}
    for block in re.findall(r"```python\n(.*?)```", TEXTS[name], re.S):
        exec(compile(block, name, "exec"), names)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_modules_docstrings(name, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {"np": np, "torch": torch, "fastpe": fastpe}
    failed, tried = doctest.testmod(importlib.import_module(name), extraglobs=names)
    assert tried and not failed


def test_every_public_name_is_in_the_manual():
    manual = "".join(TEXTS.values())
    names = [*fastpe.__all__, *fastpe.nn.__all__, *fastpe.analysis.__all__, *fastpe.hf.__all__]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", manual)] == []


def _public():
    for module in (fastpe, fastpe.nn, fastpe.analysis, fastpe.hf):
        for name in set(module.__all__) - {"BackendError", "Report"}:
            if callable(found := getattr(module, name)):
                yield found
    yield from (fastpe.Rotary.axial, fastpe.Rotary.from_config, fastpe.Rotary().at_length)


def test_every_public_docstring_has_its_arguments_and_an_example():
    lacking = [
        (each.__name__, word)
        for each in _public()
        for word in (">>>", *inspect.signature(each).parameters)
        if not re.search(rf"^\s*{word}[: ]|`{word}`", each.__doc__, re.M)
    ]
    assert lacking == []


def test_dir_lists_the_lazy_submodules():
    assert {"analysis", "hf", "nn", *fastpe.__all__} <= set(dir(fastpe))


def _anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", TEXTS[name]):
        path = PAGES[name].parent / (file or name)
        assert path.exists() and (not anchor or anchor in _anchors(path)), (file, anchor)


@pytest.mark.parametrize("name", ["performance.md", "README.md", "results"])
def test_the_tables_show_the_stored_results(name):
    assert "<!-- end -->" in TEXTS[name]
    assert page.fill(TEXTS[name], page.stored_reports()) == TEXTS[name]
