"""Building a model around each rotary class of transformers, on the meta device with no weights."""

import contextlib
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from . import completions

MODELS = Path(transformers.__file__).parent / "models"
ROTARY_CLASS = re.compile(r"^class (\w*(?:Rotary|Rope)\w*Embedding\w*)\(", re.M)
MENTIONS_ROTATION = re.compile(r"rotary|(?<![a-z])rope", re.I)


class Site(NamedTuple):
    """A rotary module, with the smallest module that holds it and its attention layers."""

    rotary: nn.Module
    owner: nn.Module
    config: PreTrainedConfig


def sources(folder: str) -> list[Path]:
    return sorted((MODELS / folder).glob("modeling_*.py"))


def rotary_classes(folder: str) -> list[str]:
    return [
        name for path in sources(folder) for name in ROTARY_CLASS.findall(path.read_text("utf-8"))
    ]


def folders() -> list[str]:
    """Returns the model folders that have a rotary class, or that use another folder's model."""
    names = (path.name for path in MODELS.iterdir() if path.is_dir())
    return sorted(name for name in names if rotary_classes(name) or _borrowed_types(name))


def _borrowed_types(folder: str) -> list[str]:
    """Returns the folder's model types if it has only configs, and no modeling code."""
    own = (name for name in MODEL_MAPPING_NAMES if model_type_to_module_name(name) == folder)
    return [] if sources(folder) else list(own)


def _subclasses_in(module: ModuleType, base: type) -> list[type]:
    classes = (each for each in vars(module).values() if isinstance(each, type))
    return [
        each for each in classes if issubclass(each, base) and each.__module__ == module.__name__
    ]


def _built(module: ModuleType, model_class: type) -> nn.Module | None:
    """Builds the model without the other families' models that it holds, or returns None."""
    others = {
        name: mock.Mock(from_config=nn.Identity) for name in vars(module) if "AutoModel" in name
    }
    annotation = inspect.signature(model_class.__init__).parameters.get("config")
    for config_class in (getattr(annotation, "annotation", None), model_class.config_class):
        # Not every default config can be built.
        with (
            contextlib.suppress(Exception),
            torch.device("meta"),
            mock.patch.dict(vars(module), others),
        ):
            return model_class(completions.config(config_class))
    return None


def _sites(model: nn.Module, names: list[str]) -> Iterator[Site]:
    for holder in model.modules():
        for child in holder.children():
            config = getattr(child, "config", getattr(holder, "config", None))
            if type(child).__name__ in names and config is not None:
                yield Site(child, holder, config)


def sites(folder: str) -> list[Site]:
    """Returns a `Site` for each of the folder's rotary classes, with each of its configs."""
    names, found = rotary_classes(folder), {}
    for name in _borrowed_types(folder):
        with contextlib.suppress(Exception), torch.device("meta"):
            model = AutoModel.from_config(completions.config(CONFIG_MAPPING[name]))
            own = _sites(model, rotary_classes(type(model).__module__.split(".")[-2]))
            found[name, name] = next(each for each in own if each.config.model_type == name)
    for path in sources(folder):
        module = importlib.import_module(f"transformers.models.{folder}.{path.stem}")
        seen = set()
        for each in sorted(
            _subclasses_in(module, PreTrainedModel), key=lambda c: "For" in c.__name__
        ):
            missing = set(names) - {name for name, _ in found}
            skipped = "For" in each.__name__ and not missing
            if each in seen or skipped or each.__name__.endswith("PreTrainedModel"):
                continue
            if (model := _built(module, each)) is not None:
                seen |= set(map(type, model.modules()))
                for site in _sites(model, names):
                    found.setdefault((type(site.rotary).__name__, type(site.config)), site)
    return list(found.values())
