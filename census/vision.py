"""Rewrites census/vision.json and docs/models.md from diffusers and timm. Run: make census

Each model is built on the meta device with its default sizes, and gets the status that `patch`
would report for it.
"""

import contextlib
import inspect
import json
import sys
import warnings
from collections.abc import Callable
from unittest import mock

import diffusers
import timm
import torch
from torch import nn

from fastpe._config import families
from fastpe.hf import _angles, _survey

from . import models, page, record

#: Arguments that switch on a rotation that is off by default.
_SWITCHES = {"use_rotary_positional_embeddings": True}


def versions() -> dict[str, str]:
    return {each.__name__: each.__version__ for each in (diffusers, timm)}


def _on_the_cpu(function: Callable) -> Callable:
    def moved(*args: object, **kwargs: object) -> object:
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return moved


def _built(build: Callable[[], nn.Module]) -> nn.Module | None:
    """Builds the model without weights, or returns None if it needs arguments."""
    with contextlib.suppress(Exception), torch.device("meta"), contextlib.ExitStack() as stack:
        model = build()
        # The probe runs each rotary module that takes positions, so its buffers need values.
        probed = (
            m
            for m in filter(_survey.is_rotary, model.modules())
            if _angles.takes_positions(type(m))
        )
        classes = {type(each) for each in probed if list(each.buffers())}
        for cls in classes:
            stack.enter_context(mock.patch.object(cls, "__init__", _on_the_cpu(cls.__init__)))
        return build() if classes else model
    return None


def _status(build: Callable[[], nn.Module]) -> str | None:
    """Returns the model's worst status, or None if it cannot be built or does not rotate."""
    if (model := _built(build)) is None:
        return None
    findings = _survey.survey(dict(model.named_modules()))
    statuses = [outcome.status for each in findings for outcome in each.outcomes]
    return max(statuses, key=record.STATUSES.index, default=None)


def _mentions_rotation(module_name: str) -> bool:
    return bool(models.MENTIONS_ROTATION.search(inspect.getsource(sys.modules[module_name])))


def of_diffusers(name: str) -> str | None:
    cls = getattr(diffusers.models, name)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        return None
    known = inspect.signature(cls.__init__).parameters
    switches = {key: value for key, value in _SWITCHES.items() if key in known}
    return _status(lambda: cls(**switches)) if _mentions_rotation(cls.__module__) else None


def of_timm(name: str) -> str | None:
    if not _mentions_rotation(timm.models.model_entrypoint(name).__module__):
        return None
    return _status(lambda: timm.create_model(name))


def main() -> None:
    warnings.simplefilter("ignore")
    found: dict = {"versions": versions()}
    for library, names, status in (
        ("diffusers", diffusers.models.__all__, of_diffusers),
        ("timm", timm.list_models(), of_timm),
    ):
        found[library] = {name: each for name in sorted(names) if (each := status(name))}
    page.VISION.write_text(json.dumps(found, indent=1) + "\n", "utf-8")
    page.PAGE.write_text(page.text(families.census()), "utf-8")


if __name__ == "__main__":
    main()
