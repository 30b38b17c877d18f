"""Which keys set a rotary module's width, base and scaling, found by changing one at a time."""

import contextlib
import copy
import dataclasses
import inspect
import math
import re
from fractions import Fraction
from typing import NamedTuple
from unittest import mock

from torch import nn
from transformers import PreTrainedConfig

from fastpe._config.families import Layer
from fastpe._config.layers import SHARE

from . import completions

#: No model has this base, so a module that shows it must have read the key that was set to it.
_SENTINEL_BASE = 12345.0
_OF_SIZES = re.compile(r"dim|size|head|channels|embd|d_model|d_kv|rate|width")
_NOT_OF_HEADS = re.compile(
    r"vocab|intermediate|image|patch|kernel|chunk|window|expert|mamba|linear"
)


class Frequencies(NamedTuple):
    """A summary of a rotary module's frequencies: their number, base and kind of scaling."""

    pairs: int
    base: float
    kind: str


def defaults(config_class: type) -> dict:
    fields = dataclasses.fields(config_class)
    return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}


def accepted_keys(config_class: type) -> list[str]:
    """Returns the keys that the class may accept: its fields, and the names quoted in its code."""
    own = [each for each in config_class.__mro__ if ".models." in each.__module__]
    code = [f.__code__ for c in own for f in vars(c).values() if inspect.isfunction(f)]
    words = [w for each in code for w in each.co_consts if isinstance(w, str) and w.isidentifier()]
    usual = ["head_dim", "rope_theta", SHARE]
    return list(dict.fromkeys([*usual, *defaults(config_class), *words]))


class Subject(NamedTuple):
    """What an experiment runs on: a rotary class and a config class, for one layer type or all."""

    rotary_class: type
    config_class: type
    layer_type: str = ""

    def config(self, **changes: object) -> PreTrainedConfig:
        return completions.config(self.config_class, **copy.deepcopy(changes))

    def module(self, config: PreTrainedConfig) -> nn.Module:
        if "layer_type" in inspect.signature(self.rotary_class.__init__).parameters:
            return self.rotary_class(config, self.layer_type)
        module = self.rotary_class(config)
        if self.layer_type and not hasattr(module, f"{self.layer_type}_inv_freq"):
            # None of the default layers has this type, so give it to all of them.
            config = copy.deepcopy(config)
            config.layer_types = [self.layer_type] * len(config.layer_types)
            module = self.rotary_class(config)
        return module

    def rope(self, config: PreTrainedConfig) -> dict:
        found = getattr(config, "rope_parameters", None) or {}
        return found[self.layer_type] if self.layer_type else found

    def frequencies(self, **changes: object) -> Frequencies | None:
        """Summarises the module for a config with these changes, or returns None if it fails."""
        # Skip validation, which would refuse a change to one size without the related sizes.
        unchecked = mock.patch.object(self.config_class, "validate", lambda _: None, create=True)
        with contextlib.suppress(Exception), unchecked:
            module = self.module(config := self.config(**changes))
            rates = getattr(module, f"{self.layer_type}_inv_freq".lstrip("_"), None)
            pairs = len(rates) if rates is not None else module.embed_positions.shape[1] // 2
            rope = self.rope(config)
            base = rope.get("rope_theta") or getattr(config, "rope_theta", None) or 10000.0
            return Frequencies(pairs, base, rope.get("rope_type", "default"))
        return None

    def arguments_for(self, **rope: object) -> dict:
        """Returns the arguments for a config with those rope parameters."""
        if not self.layer_type:
            return (
                {"rope_parameters": rope}
                if "rope_parameters" in defaults(self.config_class)
                else {}
            )
        return {"rope_parameters": self.config().rope_parameters | {self.layer_type: rope}}


def _width_exponents(subject: Subject, start: dict) -> tuple[dict[str, int], dict]:
    """Returns the exponent of each key that the width depends on, and the values of all keys.

    For `hidden_size / num_attention_heads`, the exponents are 1 and -1.
    """
    known = (
        defaults(subject.config_class)
        | completions.arguments(subject.config_class.model_type)
        | start
    )
    before, found = subject.frequencies(**start), {}
    for key, value in known.items():
        if (
            before
            and type(value) is int
            and value > 0
            and _OF_SIZES.search(key)
            and not _NOT_OF_HEADS.search(key)
        ):
            for factor in (2, 0.5):
                if after := subject.frequencies(**start | {key: int(value * factor)}):
                    exponent = math.log(after.pairs / before.pairs, factor)
                    found |= {key: round(exponent)} if abs(exponent) > 0.8 else {}
                    break
    return found, known


def _formula(exponents: dict[str, int], coefficient: int = 1) -> str:
    above = [str(coefficient)] * (coefficient != 1) + [k for k, e in exponents.items() if e > 0]
    return "/".join(["*".join(above), *(k for k, e in exponents.items() if e < 0)])


def width(subject: Subject, start: dict, share: float) -> list[str]:
    """Returns the formulas for a head's width, in the order in which the code tries them.

    `start` holds config arguments that turn scaling off, and `share` is the share of channels that
    rotate.
    """
    exponents, known = _width_exponents(subject, start)
    usual, formulas = subject.frequencies(**start), []
    # Keys that are unset by default come first, if setting them overrides the width.
    for key in accepted_keys(subject.config_class):
        if known.get(key) is None and re.search("head_dim$|kv_channels", key):
            after = subject.frequencies(**start | {key: 720})
            formulas += [key] * bool(after and after.pairs != usual.pairs)
    if exponents:
        size = math.prod(Fraction(known[key]) ** e for key, e in exponents.items())
        twice = round(2 * usual.pairs / share / size) == 2
        formulas.append(_formula(exponents, 1 + twice))
    else:
        formulas.append(str(round(2 * usual.pairs / share)))
    # If one key gives the width, find the formula that is used when that key is null.
    if len(exponents) == 1:
        without, _ = _width_exponents(subject, start | dict.fromkeys(exponents))
        formulas += [_formula(without)] * bool(without)
    return formulas


def layer(subject: Subject) -> Layer:
    """Returns the `Layer` record that says which keys set the subject's width, base and share."""
    names = [k for k in accepted_keys(subject.config_class) if re.search("rope|rotary|theta", k)]
    omitted = dict(subject.rope(subject.config()))
    kind = "axial" if omitted.get("rope_type") == "axial" else "default"
    plain = subject.arguments_for(rope_type=kind)
    # This config class needs a base in its rope parameters.
    if subject.frequencies(**plain) is None:
        plain = subject.arguments_for(rope_type=kind, rope_theta=omitted["rope_theta"])
    usual = subject.frequencies(**plain)

    def sets_base(key: str, start: dict) -> bool:
        found = subject.frequencies(**start | {key: _SENTINEL_BASE})
        return found is not None and found.base == _SENTINEL_BASE

    bases = [
        k for k in names if re.search("theta|base", k) and (sets_base(k, plain) or sets_base(k, {}))
    ]
    if len(bases) > 1 and not sets_base(bases[0], {bases[1]: 7.0}):
        bases = bases[1:]
        usual = usual._replace(base=omitted["rope_theta"])
    if bases and sets_base(bases[0], {}) and omitted.get("rope_theta") == usual.base:
        del omitted["rope_theta"]

    def pairs(**rope: object) -> int | None:
        found = subject.frequencies(
            **subject.arguments_for(rope_type=kind, rope_theta=usual.base, **rope)
        )
        return found and found.pairs

    shares: list = []
    if (whole := pairs(**{SHARE: 1.0})) != pairs(**{SHARE: 0.5}) and whole:
        stated = subject.rope(subject.config(**plain)).get(SHARE)
        default = stated or round(usual.pairs / whole, 3)
        for key in (k for k in names if re.search("factor|pct", k)):
            results = {subject.frequencies(**plain | {key: each}) for each in (0.5, 1.0)}
            shares += [key] * (len(results) == 2)
        if shares and omitted.get(SHARE) == default:
            del omitted[SHARE]
        shares.append(default)

    scaled = subject.frequencies(rope_scaling={"rope_type": "linear", "factor": 2.0})
    flat = not subject.layer_type or (scaled is not None and scaled.kind == "linear")
    omitted = {
        k: v for k, v in omitted.items() if (k, v) != ("rope_type", "default") and k != "type"
    }
    formulas = width(subject, plain, shares[-1] if shares else 1)
    found = Layer(tuple(formulas), (*bases, usual.base), tuple(shares), omitted, flat)
    return found._replace(
        **completions.HINTS.get((subject.config_class.model_type, subject.layer_type), {})
    )
