"""A recording as text, for a person who wants to know what a replayed call does.

It reads the same words that the interpreter runs. Arithmetic is shown where it is used, so each
line is a guard or a call:

    guard x.shape[1] == 512
    t0 = empty((x.shape[0], 512), dtype('float32'))
    return t0
"""

from __future__ import annotations

import struct
import textwrap
from collections.abc import Iterator, Sequence

from .program import ARRAY_WORDS, HEADER_WORDS, Op, Recording

#: For each guard, its symbol when the recorded answer was false and when it was true.
_GUARDS = {Op.EQUAL: ("!=", "=="), Op.LESS: (">=", "<")}
_REAL_GUARDS = {Op.EQUAL_REAL: Op.EQUAL, Op.LESS_REAL: Op.LESS}
_FORMULAS = {
    Op.ADD: "({} + {})",
    Op.SUBTRACT: "({} - {})",
    Op.MULTIPLY: "({} * {})",
    Op.DIVIDE: "({} // {})",
    Op.REMAINDER: "({} % {})",
    Op.AND: "({} & {})",
    Op.OR: "({} | {})",
    Op.LEAST: "min({}, {})",
    Op.GREATEST: "max({}, {})",
    Op.RECIPROCAL: "reciprocal({})",
    Op.TO_REAL: "float({})",
    Op.TO_FLOAT32: "float32({})",
    Op.UNBOX: "{}",
    Op.UNBOX_ITEM: "{}[{}]",
    Op.BOX: "{}",
    Op.BOX_REAL: "{}",
}
#: A longer expression gets a line and a name of its own.
_LONGEST = 60


def _instructions(program: bytes) -> Iterator[tuple[Op, int, list[tuple[int, int]]]]:
    """Yields each instruction's operation, the register of its result, and its operands."""
    words = memoryview(program).cast("q").tolist()
    while words:
        op, target, count = words[:HEADER_WORDS]
        end = HEADER_WORDS + 2 * count
        operands, words = words[HEADER_WORDS:end], words[end:]
        yield Op(op), target, list(zip(operands[::2], operands[1::2], strict=True))


def _name_of(value: object) -> str:
    return getattr(value, "__name__", None) or textwrap.shorten(repr(value), _LONGEST)


def listing(recording: Recording, inputs: Sequence[str]) -> str:
    """Returns the recording as text. `inputs` names each input register, such as "x.shape[0]"."""
    objects = {id(each): _name_of(each) for each in recording.kept}
    registers, lines, named = dict(enumerate(inputs, 1)), [], 0
    for op, target, operands in _instructions(recording.program):
        terms = [registers[r] if r else objects.get(word, str(word)) for r, word in operands]
        if op in _REAL_GUARDS:  # A constant among their operands is the bits of a float.
            for k, (register, word) in enumerate(operands[:2]):
                terms[k] = (
                    terms[k] if register else str(*struct.unpack("d", struct.pack("q", word)))
                )
        if symbols := _GUARDS.get(_REAL_GUARDS.get(op, op)):
            symbol = symbols[operands[2][1]]
            if not operands[0][0]:  # A constant reads better on the right.
                terms, symbol = terms[1::-1], symbol.translate(str.maketrans("<>", "><"))
            lines.append(f"guard {terms[0]} {symbol} {terms[1]}")
        elif op is Op.RETURN:
            lines.append(f"return {terms[0]}")
        elif op is Op.READ:  # Later instructions take back the registers that it leaves empty.
            words = ["address", *(f"layout[{k}]" for k in range(ARRAY_WORDS))]
            registers |= {target + k: f"{terms[0]}.{word}" for k, word in enumerate(words)}
        else:
            if op is Op.CALL:
                text = f"{terms[0]}({', '.join(terms[1:])})"
            elif op is Op.PACK:
                text = f"pack({', '.join(terms[2::2])}, and constants)"
            elif op is Op.SUBTRACT and terms[0] == "0":
                text = f"-{terms[1]}"
            else:
                text = _FORMULAS[op].format(*terms) if op in _FORMULAS else f"({', '.join(terms)})"
            if op is Op.CALL or len(text) > _LONGEST:
                lines.append(f"t{named} = {text}")
                text, named = f"t{named}", named + 1
            registers[target] = text
    return "\n".join(["recording:", *(f"    {line}" for line in lines)])
