"""The descriptions of encodings: frozen, hashable and picklable, with no width and no length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ._call import rope_config, values
from ._call.names import LAYOUTS, ColumnLayout, Preset
from ._call.rope_config import Config
from ._spec import SIZE, Spec

__all__ = ["Grid", "Rotary", "Sinusoidal"]


@dataclass(frozen=True, eq=False)
class Sinusoidal(Spec):
    """Sines and cosines of `position + start` at a geometric ladder of frequencies.

    For width d:

    - `freq_shift=None`: ceil(d/2) frequencies `base**(-2k/d)`; an odd d drops the last column.
    - `freq_shift=s`: n = d//2 frequencies `base**(-k/(n-s))`; an odd d ends in a zero column.
    - `layout` is `"interleaved"` (sin, cos, sin, cos...) or `"halves"` (sines, then cosines).
      `cos_first` swaps the two, and `amplitude` multiplies both.

    >>> fastpe.encode(1, 4, fastpe.Sinusoidal(layout="halves", amplitude=0.5))
    array([[0. , 0. , 0.5, 0.5]], dtype=float32)
    """

    base: float = 10000.0
    layout: ColumnLayout = "interleaved"
    cos_first: bool = False
    freq_shift: float | None = None
    amplitude: float = 1.0
    start: int = 0

    def __post_init__(self) -> None:
        shift = self.freq_shift
        self._settle(
            base=values.positive("base", self.base),
            layout=values.choice("layout", self.layout, LAYOUTS),
            cos_first=values.flag("cos_first", self.cos_first),
            freq_shift=None if shift is None else values.finite("freq_shift", shift),
            amplitude=values.finite("amplitude", self.amplitude),
            start=values.within_reach("start", values.fixed("start", self.start)),
        )


_PRESETS: dict[Preset, Sinusoidal] = {
    "vaswani": Sinusoidal(),
    "marian": Sinusoidal(layout="halves"),
    "tensor2tensor": Sinusoidal(layout="halves", freq_shift=1),
    "whisper": Sinusoidal(layout="halves", freq_shift=1),
    "fairseq": Sinusoidal(layout="halves", freq_shift=1, start=2),
    "musicgen": Sinusoidal(layout="halves", freq_shift=1, cos_first=True),
    "stable-diffusion": Sinusoidal(layout="halves", freq_shift=0, cos_first=True),
}


def _sinusoidal(name: str, given: object) -> Sinusoidal:
    if isinstance(given, Sinusoidal):
        return given
    if given is not None and not isinstance(given, str):
        raise TypeError(f"{name} must be a Sinusoidal or a preset's name, not {given!r}")
    return _PRESETS["vaswani" if given is None else values.choice(name, given, _PRESETS)]


def _per_axis(name: str, given: Any, count: int | None = None) -> tuple[object, ...]:
    if isinstance(given, str) or not hasattr(given, "__len__"):
        raise TypeError(f"{name} must be a sequence with one entry per grid axis, not {given!r}")
    if len(given) == 0 or count not in (None, len(given)):
        raise ValueError(f"{name} is {given!r}, but needs {count or 'one or more'} entries")
    return tuple(given)


@dataclass(frozen=True, eq=False)
class Grid(Spec):
    """An image or video grid: each axis is encoded with `axis` into its own block of channels.

    `order` lists the grid axes from the first block to the last. `widths` gives the blocks' widths
    in that order, and must add up to the width d; by default each is 2*ceil(d/2N), cropped to d.
    `step` is the spacing of the coordinates, one number or one per grid axis.

    x holds the grid as its own axes, `(..., *shape, d)`, or flattened row-major along `seq_axis`
    after `prefix` class tokens, which get no encoding.

    >>> patches = np.zeros((1, 1 + 14 * 14, 768), np.float32)
    >>> fastpe.add_positional(patches, fastpe.Grid((14, 14), "marian", prefix=1)).shape
    (1, 197, 768)
    """

    shape: Sequence[int]
    axis: Sinusoidal | Preset = "vaswani"  # becomes Sinusoidal(); torch.compile can trace a string
    _: KW_ONLY
    order: Sequence[int] | None = None
    widths: Sequence[int] | None = None
    step: float | Sequence[float] = 1.0
    prefix: int = 0

    def __post_init__(self) -> None:
        shape = tuple(values.integer("shape", n, 1) for n in _per_axis("shape", self.shape))
        count, order, widths = len(shape), self.order, self.widths
        if order is not None:
            order = tuple(values.fixed("order", k) for k in _per_axis("order", order, count))
            if sorted(order) != list(range(count)):
                raise ValueError(f"order is {order}, but must list each of 0..{count - 1} once")
        if widths is not None:
            widths = tuple(values.fixed("widths", n, 1) for n in _per_axis("widths", widths, count))
        step: object = self.step
        if not isinstance(step, float) and hasattr(step, "__len__"):  # torch 2.11 cannot ask one
            step = tuple(values.finite("step", each) for each in _per_axis("step", step, count))
        else:
            step = values.finite("step", step)
        self._settle(
            shape,
            {"shape": (SIZE,) * count},
            shape=shape,
            axis=_sinusoidal("axis", self.axis),
            order=order,
            widths=widths,
            step=step,
            prefix=values.fixed("prefix", self.prefix, 0),
        )


@dataclass(frozen=True, eq=False)
class Rotary(Spec):
    """Turns pair k of the first `dim` channels (default: all) by `position * base**(-2k/dim)`.

    Pairs are (k, k + dim/2) for `"halves"` and (2k, 2k + 1) for `"interleaved"`. `scaling` is a
    mapping like a Hugging Face config's, with `rope_type` "linear", "dynamic", "llama3" or "yarn".

    >>> fastpe.Rotary(scaling={"rope_type": "linear", "factor": 4}).scaling["factor"]
    4.0
    """

    base: float = 10000.0
    layout: ColumnLayout = "halves"
    dim: int | None = None
    scaling: Config | None = None

    def __post_init__(self) -> None:
        dim = None if self.dim is None else values.fixed("dim", self.dim, 2)
        if dim is not None and dim % 2:
            raise ValueError(f"dim is {dim}, but channels are rotated in pairs: it must be even")
        scaling = rope_config.scaling(self.scaling)
        if scaling is not None and scaling["rope_type"] == "yarn" and self.base == 1:
            raise ValueError("base is 1, but YaRN needs frequencies that differ: use a larger base")
        shown = None if scaling is None else {key: scaling[key] for key in scaling}
        lengths: tuple[int, ...] = ()
        if shown is not None and "length" in shown:
            lengths, shown["length"] = (shown["length"],), SIZE
        self._settle(
            lengths,
            {"scaling": shown},
            base=values.positive("base", self.base),
            layout=values.choice("layout", self.layout, LAYOUTS),
            dim=dim,
            scaling=scaling,
        )

    @classmethod
    def from_config(cls, mapping: Config) -> Rotary:
        """The rotation of a Hugging Face model, from its config as a dict.

        >>> fastpe.Rotary.from_config({"hidden_size": 576, "num_attention_heads": 9})
        Rotary(base=10000.0, layout='halves', dim=64, scaling=None)
        """
        return cls(**rope_config.read(mapping))

    def at_length(self, length: int) -> Rotary:
        """With dynamic NTK scaling fixed at a sequence length. Other rotations are unchanged.

        Dynamic scaling otherwise takes the length from each call's largest position, which waits
        for the GPU if the positions are there.
        """
        if self.scaling is None or self.scaling["rope_type"] != "dynamic":
            return self
        length = max(values.integer("length", length), self.scaling["max_position_embeddings"])
        scaling = {key: self.scaling[key] for key in self.scaling} | {"length": length}
        return Rotary(self.base, self.layout, self.dim, scaling)
