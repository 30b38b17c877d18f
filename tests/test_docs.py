"""The examples in the manual and in docstrings run, and the manual is whole and current."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fastpe
from bench import page

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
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


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!http)([^)#]+)", TEXTS[name])
    assert [each for each in targets if not (PAGES[name].parent / each).exists()] == []


@pytest.mark.parametrize("name", ["performance.md", "README.md"])
def test_the_tables_show_the_stored_results(name):
    assert "<!-- end -->" in TEXTS[name]
    assert page.fill(TEXTS[name], page.stored_reports()) == TEXTS[name]
