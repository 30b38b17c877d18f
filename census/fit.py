"""Fitting a family's record: trying hypotheses until `from_config` agrees with the model's code."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator

import torch
from transformers import PreTrainedConfig

from fastpe import Rotary
from fastpe._config import layers, reading
from fastpe._config.axes import SCHEMES
from fastpe._config.families import Family
from fastpe.hf import _functions
from fastpe.hf._functions import Function

from . import attention, completions, keys, probe
from .keys import Subject
from .models import Site


class UnexplainedError(Exception):
    """No record fits a family. The message finishes the sentence "a model of this type ..."."""


def layer_types(site: Site) -> list[str]:
    """Returns the layer types that the rotary module tells apart, or [""] if it takes none."""
    if "layer_type" not in inspect.signature(site.rotary.forward).parameters:
        return [""]
    return [name for name, rope in site.config.rope_parameters.items() if isinstance(rope, dict)]


def apply_functions(site: Site) -> dict[str, Function | None]:
    return attention.functions(site.owner, list(getattr(site.config, "layer_types", None) or ()))


def compare(
    subject: Subject, config: PreTrainedConfig, function: Function, rotary: Rotary
) -> Rotary | None:
    return probe.find(subject.module(config), subject.layer_type or None, function, rotary)


def _explains(
    family: Family, subject: Subject, function: Function, **changes: object
) -> Rotary | None:
    """Returns the probe's `Rotary` if `family` predicts the model's rotation, and otherwise None.

    The record must give the same `Rotary` for the bare arguments, as a config.json would have them,
    and for the full config object.
    """
    given = completions.arguments(subject.config_class.model_type) | changes
    config = subject.config(**changes)
    try:
        as_given, in_full = (
            Rotary(**reading.fields_for_family(each, family, subject.layer_type or None, []))
            for each in (given, config.to_dict())
        )
    except (ValueError, TypeError, IndexError):
        return None
    return compare(subject, config, function, in_full) if as_given == in_full else None


def sections(subject: Subject) -> tuple[list[int] | None, dict]:
    """Returns the default `mrope_section`, and the config arguments that make the module runnable.

    Some defaults do not add up to the number of pairs, and are then replaced by ones that do.
    """
    found = getattr(subject.module(config := subject.config()), "mrope_section", None)
    if found is None:
        return None, {}
    found = found.get(subject.layer_type) if isinstance(found, dict) else found
    pairs = subject.frequencies().pairs
    if sum(found) == pairs:
        return found, {}
    fitting = [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]
    return found, subject.arguments_for(**subject.rope(config) | {"mrope_section": fitting})


def _hypotheses(family: Family) -> Iterator[Family]:
    """Yields the family with each scheme of axes, layout and direction that it might have.

    Schemes with several axes come first, because on text alone they look like a plain rotation.
    """
    unshared = {name: each._replace(share=()) for name, each in family.layers.items()}
    for known in [family.layers, unshared][: 1 + (unshared != family.layers)]:
        for axes, layout in itertools.product([*SCHEMES, None], ("halves", "interleaved")):
            yield family._replace(layers=known, axes=axes, layout=layout)
        yield family._replace(layers=known, backwards=True)


def _takes_several_axes(subject: Subject) -> bool:
    return hasattr(subject.rotary_class, "recomposition_frequencies")


def _applied_by(owner: torch.nn.Module) -> set[object]:
    return set(map(attention.called_by, attention.layers(owner)[:4])) - {None}


def _with_switches(site: Site, family: Family) -> Family:
    """Flips each key that might turn the rotation off or set its layout, and records the effect."""
    config_class, needs = (
        type(site.config),
        dict(completions.SWITCHES.get(site.config.model_type, {})),
    )
    for key, value in keys.defaults(config_class).items():
        if type(value) is bool and re.search("rope|rotary|alibi|nope", key) and key not in needs:
            with torch.device("meta"), contextlib.suppress(Exception):
                config = completions.config(config_class, **{key: not value})
                before, called = map(_applied_by, (site.owner, _rebuilt(site.owner, config)))
                if before and not called:
                    needs[key] = value
                elif called != before and "interleave" in key:
                    family = family._replace(layout_key=key)
    return family._replace(needs=needs)


def _rebuilt(owner: torch.nn.Module, config: PreTrainedConfig) -> torch.nn.Module:
    more = {"layer_idx": 0} if "layer_idx" in inspect.signature(type(owner)).parameters else {}
    return type(owner)(config, **more)


def _with_defaults(family: Family, config_class: type) -> Family:
    """Adds the defaults and aliases of the keys that the family reads, and its harmless keys."""
    named = {
        *layers.formula_keys(family),
        *family.needs,
        family.layout_key,
        layers.LONGEST,
        layers.ORIGINAL,
    }
    known = keys.defaults(config_class)
    aliases = {alias: key for alias, key in config_class.attribute_map.items() if key in named}
    in_full = completions.config(config_class).to_dict()
    harmless = {k for k in (*known, *in_full) if re.search("rope|rotary", k)} - named
    if any(layers.SHARE in each.rope and not each.share for each in family.layers.values()):
        harmless.add(layers.SHARE)
    harmless |= {
        k
        for each in family.layers.values()
        for k in each.rope
        if "llama_4" in k or k == layers.LONGEST
    }
    return family._replace(
        defaults={
            key: known[key]
            for key in sorted(named & set(known))
            if known[key] is not None or key in family.needs
        },
        aliases=aliases,
        harmless=sorted(harmless - {"rope_parameters", "rope_scaling"}),
    )


def scaled(subject: Subject, **scaling: object) -> dict:
    """Returns the arguments for the subject's config with that scaling."""
    _, runnable = sections(subject)
    kept = ("rope_theta", layers.SHARE, "mrope_section")
    rope = subject.rope(subject.config(**runnable))
    return subject.arguments_for(**{key: rope[key] for key in kept if key in rope} | scaling)


def longrope(subject: Subject) -> dict:
    pairs = subject.frequencies(**scaled(subject, rope_type="default")).pairs
    factors = {"short_factor": [1.5] * pairs, "long_factor": [2.0 + k for k in range(pairs)]}
    more = {"short_mscale": 1.1, "long_mscale": 1.3, layers.ORIGINAL: 64, "factor": 4.0}
    return scaled(subject, rope_type="longrope", **factors, **more)


def _with_quirks(family: Family, subject: Subject, function: Function) -> Family:
    """Finds out whether the code reads `alpha` or longrope's mscales, and sets `reads` to match."""
    source = inspect.getsource(subject.rotary_class)
    tries = []
    if "alpha" in source:
        tries.append((["alpha"], scaled(subject, rope_type="dynamic", alpha=1000.0, factor=1.0)))
    if "mscale" in source:
        tries += [(reads, longrope(subject)) for reads in (["mscales"], ["mscales", "short only"])]
    for reads, changes in tries:
        if _explains(family._replace(reads=reads), subject, function, **changes):
            return family._replace(reads=reads)
    return family


def _misreads(family: Family, subject: Subject, key: str, value: object) -> bool:
    """Returns whether we read a config.json with that key differently from transformers' class."""
    given = completions.arguments(subject.config_class.model_type) | {key: value}
    try:
        subject.module(config := subject.config(**{key: value}))
        in_full = Rotary(
            **reading.fields_for_family(config.to_dict(), family, subject.layer_type or None, [])
        )
    except Exception:  # transformers refuses it, or so do we
        return False
    with contextlib.suppress(ValueError):
        return (
            Rotary(**reading.fields_for_family(given, family, subject.layer_type or None, []))
            != in_full
        )
    return False


def _with_untold(family: Family, subjects: list[Subject]) -> Family:
    """Records the old keys that only transformers' own config class converts correctly."""
    config_class = subjects[0].config_class
    known, untold = keys.defaults(config_class), {}
    tries = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, layers.ORIGINAL: 64}}
    for key in keys.accepted_keys(config_class):
        if re.search("rope|rotary|head_dim", key) and type(known.get(key, 0.0)) is not bool:
            number = 0.5 if re.search("factor|pct", key) else 96 if "dim" in key else 777.0
            tries.setdefault(key, [number] * 128 if key.endswith("factors") else number)
    for key, value in tries.items():
        if any(_misreads(family, each, key, value) for each in subjects):
            untold[key] = known.get(
                key, getattr(subjects[0].config(), key, None) if "dim" in key else None
            )
    return family._replace(untold=untold)


def _with_indexer(family: Family, site: Site, subject: Subject) -> Family:
    """Finds the layout in the indexer, the part of a sparse attention that chooses its keys."""
    if subject.layer_type:
        return family  # `families.AMENDED` says which of its rotations the indexer uses.
    indexers = {type(m) for m in site.owner.modules() if type(m).__name__.endswith("Indexer")}
    functions = [f for each in indexers for f in _functions.used_by(each).values()]
    for function, layout in itertools.product(functions, ("halves", "interleaved")):
        trial = family._replace(layout=layout, layout_key=None)
        if _explains(trial, subject, function, **sections(subject)[1]):
            return family._replace(indexer=layout)
    return family


def family_of(site: Site) -> Family:
    """Returns the record that explains the site's rotation, or raises `UnexplainedError`."""
    if list(site.rotary.parameters()):
        raise UnexplainedError("learns its frequencies, so no config has them: pass cos and sin")
    subjects = [Subject(type(site.rotary), type(site.config), name) for name in layer_types(site)]
    by_type = apply_functions(site)
    usual = next(filter(None, by_type.values()), None)
    if usual is None or "position_ids" not in inspect.signature(site.rotary.forward).parameters:
        raise UnexplainedError("does not rotate by position_ids: pass its cos and sin")
    family = Family(
        {each.layer_type: keys.layer(each) for each in subjects},
        sections=sections(subjects[0])[0],
        unrotated=sorted(name for name, each in by_type.items() if name and each is None),
    )
    family = _with_defaults(_with_switches(site, family), type(site.config))
    rotated = [each for each in subjects if each.layer_type not in family.unrotated]
    functions = [by_type.get(each.layer_type) or usual for each in rotated]
    several = hasattr(site.rotary, "mrope_section")
    for each in _hypotheses(family):
        if (each.axes and not _takes_several_axes(subjects[0])) or (several and not each.axes):
            continue
        trials = (
            _explains(each, s, f, **sections(s)[1]) for s, f in zip(rotated, functions, strict=True)
        )
        if (match := next(trials)) and all(trials):
            each = _with_defaults(each._replace(last=match.first < 0), type(site.config))
            if '"rope_theta": theta' in inspect.getsource(type(site.owner)):
                each = each._replace(reads=["layer bases"])
            each = _with_indexer(each, site, rotated[0])
            return _with_untold(_with_quirks(each, rotated[0], functions[0]), rotated)
    raise UnexplainedError("has a rotation that no Rotary expresses")
