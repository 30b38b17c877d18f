"""Replay: the one way that a call avoids running Python.

Checking and planning a call takes most of a millisecond in Python, while a small kernel takes a
microsecond. So the first call of its kind runs the ordinary code on traced sizes, and leaves a
recording: the integer arithmetic, every comparison as a guard, and the few calls that allocate and
launch. Native code runs that for each later call whose guards hold, at whatever sizes.

    call(entry, x=np.zeros((4, 8)))  # No recording fits, so `entry.route` gets a `Miss`.
    call(entry, x=np.zeros((9, 8)))  # This is replayed.

A check is a comparison, so none can be skipped: a call that would fail one fits no recording, and
meets the check itself. With FASTPE_REPLAY=0 nothing is recorded, and every call is a miss.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastpe_kernels import memo
from fastpe_kernels.errors import BackendError
from fastpe_kernels.replay import assembler
from fastpe_kernels.replay.listing import listing
from fastpe_kernels.replay.program import Player, Recording
from fastpe_kernels.replay.tape import Tape, TracedObject

from .._arrays.registry import is_jax, library_of
from .._call.names import Array
from .._call.request import Pair, Request, each_of
from . import backends, proxies

#: The most recordings that are kept under one key. A key needs several, for other widths and for
#: sizes that choose another kernel. The oldest are dropped first.
MOST_RECORDINGS = 256

_recordings: dict[Hashable, tuple[Recording, ...]] = memo.cache()
_log = logging.getLogger("fastpe.replay")


@dataclass(frozen=True, eq=False)
class Entry:
    """A caller of `call`, such as a public function or a PyTorch operator.

    The entry is part of a call's key, so each has its own recordings.
    """

    #: Makes a request of the call's arguments.
    parse: Callable[..., Request | Pair]
    #: Runs a call that no recording fits, and may record it.
    route: Callable[[Miss], Array]


proxies.READERS[Entry] = proxies.CONSTANT


class Miss(NamedTuple):
    """A call that no recording fits."""

    #: The key that a recording of this call is kept under. It is None if the call cannot be
    #: replayed, as when native code cannot read some argument.
    key: Hashable
    #: The sizes and addresses as native code read them.
    inputs: bytes
    entry: Entry
    #: The positional arguments and then the keyword arguments, whose keywords are in `names`.
    arguments: tuple[object, ...]
    names: tuple[str, ...]

    def request(self) -> Request | Pair:
        count = len(self.arguments) - len(self.names)
        keywords = dict(zip(self.names, self.arguments[count:], strict=True))
        return self.entry.parse(*self.arguments[:count], **keywords)

    def can_record(self, asked: Request | Pair) -> bool:
        """Whether the request's arrays are the arguments themselves, with nothing to convert.

        A replay passes the arguments straight to the kernel, so it could not repeat a conversion.
        """
        if self.key is None:
            return False
        passed = {id(each) for each in self.arguments if proxies.is_array(each)}
        for request in each_of(asked):
            like, out = request.like(), request.out
            arrays = [each for each in (*request.arrays, out) if each is not None]
            if like is None or not all(id(each) in passed for each in arrays):
                return False
            if out is not None and library_of(out) is not library_of(like):
                return False
            if not all(library_of(each).is_ready(each) for each in arrays):
                return False
        return True

    def record(self, run: Callable[[Tape, Request | Pair], TracedObject]) -> Array:
        """Returns the result of `run` on a new tape, and keeps the recording if there is one.

        `run` gets the request with an `ArrayProxy` in place of each array.
        """
        tape = Tape()
        try:
            if self.key is None:
                return run(tape, proxies.untraced(tape, self.request())).value
            given = tuple(proxies.proxy(tape, each) for each in self.arguments)
            result = run(tape, self._replace(arguments=given).request())
            if assembler.packed_inputs(tape) != self.inputs:
                proxies.distrust(self.arguments)
            elif recording := assembler.assemble(tape, result):
                self._keep(recording)
            return result.value
        finally:
            tape.erase()

    def _keep(self, recording: Recording) -> None:
        others, size = _recordings.get(self.key, ())[: MOST_RECORDINGS - 1], len(recording.program)
        # The caches are about to be emptied. Keeping the other recordings would keep their tables.
        if not memo.fits(size):
            others = ()
        memo.remember(_recordings, self.key, (recording, *others), size)
        if _log.isEnabledFor(logging.DEBUG):
            unnamed = (f"argument{k}" for k in range(len(self.arguments) - len(self.names)))
            named = zip((*unnamed, *self.names), self.arguments, strict=True)
            inputs = [name for each in named for name in proxies.input_names(*each)]
            _log.debug("%s", listing(recording, inputs))


def _in_python(entry: Entry, /, *arguments: object, **keywords: object) -> Array:
    """Takes the place of the native interpreter when replay is off, so every call is a miss."""
    return entry.route(Miss(None, b"", entry, (*arguments, *keywords.values()), tuple(keywords)))


def _miss(
    key: Hashable, inputs: bytes, given: tuple[Any, ...], names: tuple[str, ...] | None
) -> Array:
    """Handles a call that no recording fits. `given` is its `Entry` and then its arguments."""
    names = names or ()
    # If an argument's type has only now been given a reader, the call may be replayable after all.
    if key is None and sum(map(proxies.admit, given)):
        count = len(given) - len(names)
        return call(*given[:count], **dict(zip(names, given[count:], strict=True)))
    return given[0].route(Miss(key, inputs, given[0], given[1:], names))


def _start(*arguments: Any, **keywords: object) -> Array:
    """Serves each `call` until one needs a kernel, and then rebinds it to the native interpreter.

    JAX arrays and the backends that run no kernel gain nothing from replay, and should not wait for
    the interpreter to compile.
    """
    global call
    for each in (*arguments, *keywords.values()):
        if is_jax(each) or (isinstance(each, str) and each in ("portable", "reference")):
            return _in_python(*arguments, **keywords)
    chosen: Callable[..., Array] = _in_python
    if os.environ.get("FASTPE_REPLAY") != "0":
        # If Numba cannot compile, the backends that need no compiled code still run.
        with contextlib.suppress(BackendError):
            player = Player(proxies.READERS, _recordings.get, _miss)
            chosen = backends.builtin("replay.interpreter", player)
    call = chosen
    return call(*arguments, **keywords)


#: `call(entry, *arguments, **keywords)` runs the request that `entry.parse` makes of those
#: arguments, and returns its result.
call: Callable[..., Array] = _start
