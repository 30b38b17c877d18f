"""The descriptions of encodings: frozen, hashable and picklable, with no width and no length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar

from ._call import scalings, values
from ._call.names import LAYOUTS, ColumnLayout, Preset
from ._call.scalings import Config
from ._config import reading
from ._plan import columns, frequencies
from ._plan.columns import Column
from ._spec import SIZE, Spec

__all__ = ["Grid", "RMSNorm", "Rotary", "Sinusoidal"]


@dataclass(frozen=True, eq=False)
class Sinusoidal(Spec):
    """Describes an encoding of sines and cosines of the position, for any width d.

    Args:
        base: the frequencies fall in a geometric series from 1 to about `1 / base`.
        layout: "interleaved" alternates sines and cosines, and "halves" puts all the sines first.
        cos_first: whether the cosines come before the sines.
        freq_shift: with None, there are ceil(d/2) frequencies `base**(-2k/d)`, and an odd d drops
            the last column. With a number s, there are n = d//2 frequencies `base**(-k/(n-s))`, and
            an odd d ends in a column of zeros.
        amplitude: multiplies the encoding.
        start: is added to every position.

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

    def _columns(self, width: int, inputs: int, stepped: bool) -> list[Column]:
        rates = frequencies.sinusoidal(self.base, self.freq_shift, width)
        found = columns.arranged(rates, [0] * len(rates), self.layout, self.cos_first)
        return [*found, columns.ZERO][:width]

    def _check_width(self, width: int) -> None:
        values.check_width(width)
        if self.freq_shift is not None and width >= 4 and self.freq_shift >= width // 2:
            raise ValueError(
                f"freq_shift is {self.freq_shift}, but at width {width} it must be less "
                f"than {width // 2}, the number of frequencies"
            )

    _start = property(lambda self: self.start)
    _amplitude = property(lambda self: self.amplitude)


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


def _per_axis(name: str, given: object, count: int | None = None) -> tuple[object, ...]:
    return values.entries(name, given, "grid axis", count)


def _one_or_per_axis(name: str, given: object, count: int) -> float | tuple[float, ...]:
    """Check and return a finite number, or a tuple with one for each of `count` grid axes."""
    # Floats are tested for first, because torch.compile in 2.11 cannot trace `hasattr` on one.
    if isinstance(given, float) or not hasattr(given, "__len__"):
        return values.finite(name, given)
    return tuple(values.finite(name, each) for each in _per_axis(name, given, count))


@dataclass(frozen=True, eq=False)
class Grid(Spec):
    """Describes the encoding of an image or a video. Each of its N axes gets a block of channels.

    x holds the grid as its own axes, `(..., *shape, d)`, or flattened row by row along `seq_axis`.

    Args:
        shape: the size of each grid axis. A None is read from x, which must then not be flattened.
        axis: the `Sinusoidal`, or the preset, with which each axis is encoded.
        order: the grid axes, from the first block of channels to the last.
        widths: the blocks' widths in that order, which must add up to the width d. By default each
            is `2 * ceil(d / (2 * N))`, and the result is cropped to d.
        step: the distance between neighbouring cells, as one number or one for each axis.
        prefix: the number of class tokens before a flattened grid. They get no encoding.
        extent: sets each axis's step to this number divided by its size, in place of `step`.

    >>> patches = np.zeros((1, 1 + 14 * 14, 768), np.float32)
    >>> fastpe.add_positional(patches, fastpe.Grid((14, 14), "marian", prefix=1)).shape
    (1, 197, 768)
    """

    shape: Sequence[int | None]
    # The default becomes `Sinusoidal()`. It is given by name because torch.compile can trace a
    # string.
    axis: Sinusoidal | Preset = "vaswani"
    _: KW_ONLY
    order: Sequence[int] | None = None
    widths: Sequence[int] | None = None
    step: float | Sequence[float] = 1.0
    prefix: int = 0
    extent: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        sizes = _per_axis("shape", self.shape)
        shape = tuple(n if n is None else values.integer("shape", n, 1) for n in sizes)
        count, order, widths = len(shape), self.order, self.widths
        if order is not None:
            order = tuple(values.fixed("order", k) for k in _per_axis("order", order, count))
            if sorted(order) != list(range(count)):
                raise ValueError(f"order is {order}, but must list each of 0..{count - 1} once")
        if widths is not None:
            widths = tuple(values.fixed("widths", n, 1) for n in _per_axis("widths", widths, count))
        step, prefix = (
            _one_or_per_axis("step", self.step, count),
            values.fixed("prefix", self.prefix, 0),
        )
        more = (
            {}
            if self.extent is None
            else {"extent": _one_or_per_axis("extent", self.extent, count)}
        )
        if more and step != 1:
            raise ValueError(f"extent sets the step of a grid of shape {shape}, so pass no step")
        known = tuple(n for n in shape if n is not None)
        if prefix and len(known) < count:
            raise ValueError(
                f"shape is {shape}, but a grid with a prefix is flattened, where x cannot "
                "tell its sizes"
            )
        self._settle(
            known,
            {"shape": tuple(n if n is None else SIZE for n in shape)},
            shape=shape,
            axis=_sinusoidal("axis", self.axis),
            order=order,
            widths=widths,
            step=step,
            prefix=prefix,
            **more,
        )

    def _blocks(self, width: int) -> list[tuple[int, int]]:
        """Returns the grid axis and the uncropped width of each block of columns."""
        count = len(self.shape)
        widths = self.widths or [2 * -(-width // (2 * count))] * count
        return list(zip(self.order or range(count), widths, strict=True))

    def _columns(self, width: int, inputs: int, stepped: bool) -> list[Column]:
        steps, each = self._steps if stepped else [1.0] * len(self.shape), self._each_axis
        return [
            Column(rate * Decimal(steps[axis]), function, axis, rate * each.start)
            for axis, size in self._blocks(width)
            for rate, function, *_ in each._columns(size, 1, stepped)
        ][:width]

    def _check_width(self, width: int) -> None:
        values.check_width(width)
        if self.widths is not None and sum(self.widths) != width:
            raise ValueError(f"widths is {self.widths}, but must add up to the width, {width}")
        for _, size in self._blocks(width):
            self._each_axis._check_width(size)

    _grid = _whole_grid = property(lambda self: self)
    _coordinates = property(lambda self: len(self.shape))
    _prefix = property(lambda self: self.prefix)
    _amplitude = property(lambda self: self.axis.amplitude)

    @property
    def _each_axis(self) -> Sinusoidal:
        return _sinusoidal("axis", self.axis)

    @property
    def _steps(self) -> tuple[float, ...]:
        """The spacing of the coordinates along each axis. The grid must have all its sizes."""
        given: Any = self.step if self.extent is None else self.extent
        each = given if isinstance(given, tuple) else (given,) * len(self.shape)
        return each if self.extent is None else tuple(e / n for e, n in zip(each, self._sizes))  # noqa: B905

    def _sized(self, shape: Sequence[int]) -> Grid:
        """Return this grid with another shape and no prefix."""
        how = {"order": self.order, "widths": self.widths, "step": self.step, "extent": self.extent}
        return Grid(shape, self.axis, **how)  # type: ignore[arg-type]


def _rotated_width(dim: object, implied: dict[str, int]) -> int | None:
    """Return the number of rotated channels, or None if no field sets it.

    `implied` has the width that each of the other fields stands for. All must agree with `dim`.
    """
    widths = implied if dim is None else {"dim": values.fixed("dim", dim, 2)} | implied
    for name, width in widths.items():
        if width % 2:
            raise ValueError(
                f"{name} is {width}, but channels are rotated in pairs: it must be even"
            )
    if len(set(widths.values())) > 1:
        raise ValueError(f"these stand for different numbers of rotated channels: {widths}")
    return next(iter(widths.values()), None)


def _even_widths(name: str, given: object) -> tuple[int, ...]:
    widths = tuple(values.fixed(name, n, 2) for n in values.entries(name, given, "block"))
    if any(n % 2 for n in widths):
        raise ValueError(
            f"{name} is {widths}, but channels are rotated in pairs: each must be even"
        )
    return widths


def _is_of_a_grid(rates: Sequence[float] | None, axes: Sequence[int] | None) -> bool:
    """Return whether a rotation means nothing without coordinates.

    A multimodal language model deals one falling series of frequencies out to its axes, so a text
    token needs only a position. In a grid's rotation, the series starts again for each axis.
    """
    if rates is None or axes is None or max(axes) == min(axes):
        return False
    sizes = [abs(rate) for rate in rates if rate]
    return any(sizes[k] >= sizes[k - 1] for k in range(1, len(sizes)))


#: A `Rotary`'s text and its repr show these fields only where they differ from these defaults.
_USUAL = {"frequencies": None, "axes": None, "blocks": None, "first": 0, "amplitude": 1.0}


@dataclass(frozen=True, eq=False, repr=False)
class Rotary(Spec):
    """Describes a rotary embedding, which rotates pair k by `position * base**(-2k/dim)`.

    Args:
        base: sets the frequencies. Configs call it `rope_theta`.
        layout: "halves" pairs channel k with k + dim/2, and "interleaved" pairs 2k with 2k + 1.
        dim: how many channels are rotated. By default, all of them are.
        scaling: a mapping like a Hugging Face config's, with a `rope_type` of "linear", "dynamic",
            "llama3", "yarn", "longrope" or "proportional".
        frequencies: one for each pair, in radians per position, in place of `base` and `scaling`. A
            frequency of 0 leaves its pair alone.
        axes: for each pair, the index of the coordinate that rotates it.
        blocks: widths that add up to `dim`. "halves" then pairs the channels inside each block.
        first: the first rotated channel, counted from the end if it is negative.
        amplitude: multiplies the rotated channels.

    >>> fastpe.Rotary(scaling={"rope_type": "linear", "factor": 4}).scaling["factor"]
    4.0
    """

    base: float = 10000.0
    layout: ColumnLayout = "halves"
    dim: int | None = None
    scaling: Config | None = None
    frequencies: Sequence[float] | None = None
    axes: Sequence[int] | None = None
    blocks: Sequence[int] | None = None
    first: int = 0
    amplitude: float = 1.0
    if TYPE_CHECKING:
        _needs_coordinates: ClassVar[bool]

    def __post_init__(self) -> None:
        scaling, rates, axes, blocks = scalings.settle(self.scaling), None, None, None
        implied = {}
        if self.frequencies is not None:
            given = values.entries("frequencies", self.frequencies, "pair")
            rates = tuple(values.finite("frequencies", each) for each in given)
            implied["frequencies"] = 2 * len(rates)
            if scaling is not None:
                raise ValueError("frequencies are taken as they are, so scaling must be None")
        if self.axes is not None:
            axes = tuple(
                values.fixed("axes", k, 0) for k in values.entries("axes", self.axes, "pair")
            )
            implied["axes"] = 2 * len(axes)
            if max(axes) >= values.MAX_AXES:
                raise ValueError(
                    f"axes has {max(axes)}, but at most {values.MAX_AXES} are supported"
                )
        if self.blocks is not None:
            blocks = _even_widths("blocks", self.blocks)
            implied["blocks"] = sum(blocks)
        if scaling is not None and scaling["rope_type"] == "longrope":
            implied |= {key: 2 * len(scaling[key]) for key in ("short_factor", "long_factor")}
        if scaling is not None and scaling["rope_type"] == "yarn" and self.base == 1:
            raise ValueError("base is 1, but YaRN needs frequencies that differ: use a larger base")
        dim, first = _rotated_width(self.dim, implied), values.fixed("first", self.first)
        if first < 0 and -first < (dim or 2):
            raise ValueError(f"first is {first}, which leaves no room for {dim or 2} channels")

        rest = {"frequencies": rates, "axes": axes, "blocks": blocks, "first": first}
        unusual: dict[str, object] = {}
        for name, value in (
            *rest.items(),
            ("amplitude", values.finite("amplitude", self.amplitude)),
        ):
            object.__setattr__(self, name, value)
            if value != _USUAL[name]:
                unusual[name] = value
        object.__setattr__(self, "_needs_coordinates", _is_of_a_grid(rates, axes))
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
            **unusual,
        )

    def _columns(self, width: int, inputs: int, stepped: bool) -> list[Column]:
        """Returns all the cosines and then all the sines, whatever the layout of the channels."""
        if self.frequencies is None:
            rates = frequencies.rotary(self.base, self.scaling, width)
        else:
            rates = [Decimal(each) / frequencies.turn() for each in self.frequencies]
        return columns.arranged(rates, self.axes or [0] * len(rates), "halves", cos_first=True)

    def _check_width(self, width: int) -> None:
        """A head may have any width. The shape rule of a rotation checks the part that rotates."""

    _coordinates = property(lambda self: None if self.axes is None else max(self.axes) + 1)
    _amplitude = property(lambda self: self.amplitude * scalings.amplitude(self.scaling))
    _interleaved = property(lambda self: self.layout == "interleaved")
    _paired_within = property(lambda self: () if self._interleaved else self.blocks or ())
    _scaling = property(lambda self: self.scaling)

    def __repr__(self) -> str:
        state = self.__getstate__().items()
        shown = (f"{k}={v!r}" for k, v in state if k not in _USUAL or v != _USUAL[k])
        return f"{type(self).__qualname__}({', '.join(shown)})"

    @classmethod
    def axial(
        cls, widths: Sequence[int], *, base: float = 10000.0, layout: ColumnLayout = "halves"
    ) -> Rotary:
        """Returns a rotation for a grid, in which each coordinate rotates a run of pairs.

        Args:
            widths: the number of channels for each coordinate. Their frequencies are those of a
                `Rotary` with that `dim`.
            base: sets the frequencies.
            layout: says which channels form pairs, over the whole width.

        >>> fastpe.Rotary.axial([2, 4], base=100).frequencies
        (1.0, 1.0, 0.1)
        """
        base, widths = values.positive("base", base), _even_widths("widths", widths)
        values.check_width(sum(widths))
        rates = [rate for width in widths for rate in frequencies.radians(base, None, width)]
        axes = [axis for axis, width in enumerate(widths) for _ in range(width // 2)]
        return cls(base, layout, frequencies=rates, axes=axes)

    @classmethod
    def from_config(
        cls, mapping: object, *, layer_type: str | None = None, layout: ColumnLayout | None = None
    ) -> Rotary:
        """Returns the rotation of a Hugging Face model, or refuses a config that leaves it open.

        A vision model's rotation needs that model's own coordinates, which docs/models.md lists.

        Args:
            mapping: the model's config object, or the content of its config.json.
            layer_type: chooses among the rotations of a model that has several.
            layout: says which channels form pairs. It is needed if the `model_type` is missing or
                unknown and no key says so. Otherwise it replaces the model's own layout.

        >>> fastpe.Rotary.from_config({"model_type": "cohere", "num_attention_heads": 128})
        Rotary(base=500000.0, layout='interleaved', dim=64, scaling=None)
        """
        doubts: list[str] = []
        stated = None if layout is None else values.choice("layout", layout, LAYOUTS)
        rotary = cls(**reading.fields(mapping, layer_type, stated, doubts))
        if doubts:
            listed = "; also, ".join(dict.fromkeys(doubts))
            raise ValueError(f"the config does not settle the rotation, because {listed}")
        return rotary

    def at_length(self, length: int) -> Rotary:
        """Returns a copy with dynamic NTK or longrope scaling fixed at a sequence length.

        Those two otherwise take the length from each call's largest position. For dynamic NTK, that
        waits for the GPU if the positions are there. Any other `Rotary` is returned unchanged.

        Args:
            length: the number of tokens that the frequencies are for.

        >>> scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 64}
        >>> fastpe.Rotary(scaling=scaling).at_length(100).scaling["length"]
        100
        """
        trained = scalings.trained_length(self.scaling)
        if self.scaling is None or trained is None:
            return self
        length = max(values.integer("length", length), trained)
        if self.scaling["rope_type"] == "longrope":  # It has only a short and a long state.
            length = trained + 1 if length > trained else trained
        scaling = {key: self.scaling[key] for key in self.scaling} | {"length": length}
        return self._with(scaling, self.axes)

    def _with(self, scaling: Config | None, axes: Sequence[int] | None) -> Rotary:
        """Return a copy with that scaling and those axes.

        The copy is built field by field, because torch.compile cannot trace `dataclasses.replace`
        here.
        """
        last = self.blocks, self.first, self.amplitude
        return Rotary(self.base, self.layout, self.dim, scaling, self.frequencies, axes, *last)


@dataclass(frozen=True, eq=False)
class RMSNorm(Spec):
    """Scales each head before it is rotated: `x / sqrt(mean(x**2) + eps) * (weight + offset)`.

    Pass it as `norm=` to `apply_rotary`, and the model's own weight as `norm_weight=`.

    Args:
        eps: added to the mean. It must be greater than 0.
        weight_offset: added to the weight. Gemma and Qwen3.5 store their weights less 1.
        across_heads: whether the mean is over all of a token's heads, as in OLMo 2 and Wan.

    >>> fastpe.apply_rotary(np.array([[3.0, 4.0]]), norm=fastpe.RMSNorm()).round(4)
    array([[0.8485, 1.1314]])
    """

    eps: float = 1e-6
    weight_offset: float = 0.0
    across_heads: bool = False

    def __post_init__(self) -> None:
        self._settle(
            eps=values.positive("eps", self.eps),
            weight_offset=values.finite("weight_offset", self.weight_offset),
            across_heads=values.flag("across_heads", self.across_heads),
        )
