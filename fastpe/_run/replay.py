"""Replay: the one way that a call avoids running Python.

A `Replayer` is called with a function that makes a `Request`, and that function's arguments. The
first call of its kind runs the ordinary code on traced sizes, and so leaves a recording: the
integer arithmetic, every comparison as a guard, and the few calls that allocate and launch. Native
code runs that for each later call whose guards hold, at whatever sizes. A check is a comparison, so
none can be skipped: a call that would fail one fits no recording, and meets the check itself.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from fastpe_kernels import memo
from fastpe_kernels.errors import BackendError
from fastpe_kernels.replay import assembler
from fastpe_kernels.replay.program import Player, Recording
from fastpe_kernels.replay.tape import Held, Tape

from .._arrays.registry import library_of
from .._call.names import Array
from .._call.request import Pair, Request
from . import backends, operands

#: Under one key: for other widths, and for sizes that choose another kernel. The oldest go first.
MOST_RECORDINGS = 256

#: Carries out a request whose arrays are `Operand`s, and gives its result.
Perform = Callable[[Tape, Request | Pair], Held]
Recordings = dict[Hashable, tuple[Recording, ...]]


class Miss(NamedTuple):
    """A call that no recording fits."""

    recordings: Recordings
    #: None if native code could not read some argument.
    key: Hashable
    inputs: bytes
    parse: Callable[..., Request | Pair]
    arguments: tuple[object, ...]

    def request(self) -> Request | Pair:
        return self.parse(*self.arguments)

    def can_record(self, request: Request | Pair) -> bool:
        """Whether its arrays are the arguments themselves, with nothing to convert."""
        if isinstance(request, Pair):
            return all(map(self.can_record, request))
        if self.key is None:
            return False
        given = {id(each) for each in self.arguments if operands.is_array(each)}
        arrays = [each for each in (*request.arrays, request.out) if each is not None]
        if not all(id(each) in given for each in arrays):
            return False
        leader = request.leading_array()
        if leader is None or (
            request.out is not None and library_of(request.out) is not library_of(leader)
        ):
            return False
        return all(library_of(each).is_ready(each) for each in arrays)

    def record(self, perform: Perform) -> Array:
        tape = Tape()
        try:
            stand_ins = [operands.stand_in(tape, each) for each in self.arguments]
            result = perform(tape, self.parse(*stand_ins))
            if self.key is not None and assembler.packed_inputs(tape) != self.inputs:
                operands.distrust(self.arguments)
            elif self.key is not None and (recording := assembler.assemble(tape, result)):
                others = self.recordings.get(self.key, ())[: MOST_RECORDINGS - 1]
                size = len(recording.program)
                if not memo.fits(size):  # the others are about to go, with the tables they hold
                    others = ()
                memo.remember(self.recordings, self.key, (recording, *others), size)
            return result.value
        finally:
            tape.erase()


class Replayer:
    """`call(parse, *arguments)` replays, or else leaves the call to `serve`."""

    def __init__(self, serve: Callable[[Miss], Array]) -> None:
        self._serve = serve
        self._recordings: Recordings = memo.cache()
        self.call: Callable[..., Array] = self._start

    def _start(self, *given: object) -> Array:
        try:
            player = Player(operands.READERS, self._recordings.get, self._miss)
            self.call = backends.builtin("replay.interpreter", player)
        except BackendError:  # The backends that need no compiled code can run without replay.
            self.call = lambda *given: self._miss(None, b"", given)
        return self.call(*given)

    def _miss(self, key: Hashable, inputs: bytes, given: tuple[Array, ...]) -> Array:
        if key is None and sum(map(operands.admit, given)):
            return self.call(*given)
        parse, *arguments = given
        return self._serve(Miss(self._recordings, key, inputs, parse, tuple(arguments)))
