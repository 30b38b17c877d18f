"""The built-in function that every call goes through, which replays recordings natively.

It is compiled, so that a call that fits a recording skips the Python that checks and plans it:

    key, inputs = read(arguments)
    for recording in find(key):
        if its guards hold for the inputs:
            return what it computes, allocates and launches
    return miss(key, inputs, arguments, names)

In these routines, every Python object and every buffer is an int that holds its address.
"""

from __future__ import annotations

from ..cpu import cpython as py
from ..cpu.cpython import cpu
from ..cpu.routines import routine
from ..dsl.machine import Part
from ..dsl.values import Value, builder, constant
from .arguments import RAISED, read_all, read_array, reader_of
from .program import HEADER_WORDS, MAX_OPERANDS, REGISTERS, Op, Player, Recording

_DOES_NOT_APPLY = -1
_READERS, _FIND, _MISS = map(Player._fields.index, ("readers", "find", "miss"))
_PROGRAM = Recording._fields.index("program")

real = cpu.part(lambda bits: bits.view("float64"))
to_real = cpu.part(lambda n: n.to("float64").view("int64"))
to_float32 = cpu.part(lambda bits: bits.view("float64").to("float32").view("int32").to("int64"))
reciprocal = cpu.part(lambda n: Value(builder().udiv(constant(-1, "int64").raw, n.raw)))
register_memory, owned_memory = py.stack(REGISTERS), py.stack(REGISTERS)
operand_memory, few_words = py.stack(MAX_OPERANDS), py.stack(4)


@routine
def _operand(registers: int, instruction: int, k: int) -> int:
    at = HEADER_WORDS + 2 * k
    return py.get(registers, py.get(instruction, at)) + py.get(instruction, at + 1)


@routine
def _compare(op: int, left: int, right: int) -> bool:
    if op == Op.EQUAL:
        return left == right
    if op == Op.LESS:
        return left < right
    return real(left) == real(right) if op == Op.EQUAL_REAL else real(left) < real(right)


@routine
def _compute(op: int, left: int, right: int) -> int:
    if op == Op.ADD:
        return left + right
    if op == Op.SUBTRACT:
        return left - right
    if op == Op.MULTIPLY:
        return left * right
    if op == Op.DIVIDE:
        return left // right
    if op == Op.REMAINDER:
        return left % right
    if op == Op.AND:
        return left & right
    if op == Op.OR:
        return left | right
    if op == Op.LEAST:
        return min(left, right)
    if op == Op.GREATEST:
        return max(left, right)
    if op == Op.TO_REAL:
        return to_real(left)
    return reciprocal(max(left, 1)) if op == Op.RECIPROCAL else to_float32(left)


@routine
def _make(op: int, operands: int, count: int) -> int:
    """Runs an instruction that makes an object, and returns that, or 0 with an exception set."""
    if op == Op.CALL:
        return py.vectorcall(py.get(operands, 0), operands + 8, count - 1, 0)
    if op == Op.BOX:
        return py.new_int(py.get(operands, 0))
    if op == Op.BOX_REAL:
        return py.new_float(real(py.get(operands, 0)))
    if op == Op.TUPLE:
        return py.tuple_of(operands, count)
    template = py.get(operands, 0)
    packed: int = py.new_bytes(py.bytes_content(template), py.bytes_size(template))
    if packed:
        words = py.bytes_content(packed)
        for k in range(count // 2):
            py.put(words, py.get(operands, 2 * k + 1), py.get(operands, 2 * k + 2))
    return packed


@routine
def _play(readers: int, instruction: int, registers: int) -> int:
    """Runs one program, and returns its result, `_DOES_NOT_APPLY`, or 0 with an exception set."""
    operands, owned, made, result = operand_memory(), owned_memory(), 0, _DOES_NOT_APPLY
    while True:
        op, target, count = py.get(instruction, 0), py.get(instruction, 1), py.get(instruction, 2)
        if op <= Op.TO_FLOAT32.value:
            left, right = _operand(registers, instruction, 0), _operand(registers, instruction, 1)
            if op >= Op.ADD.value:
                py.put(registers, target, _compute(op, left, right))
            elif _compare(op, left, right) != _operand(registers, instruction, 2):
                break
        elif op >= Op.BOX.value:
            for k in range(count):
                py.put(operands, k, _operand(registers, instruction, k))
            new = _make(op, operands, count)
            if not new:
                result = 0
                break
            py.put(registers, target, new)
            py.put(owned, made, new)
            made += 1
        else:
            given = _operand(registers, instruction, 0)
            if op == Op.RETURN:
                result = given
                py.retain(result)
                break
            if op == Op.READ:
                _, reader = reader_of(readers, given)
                into = registers + 8 * target
                if not reader or read_array(reader, given, into, operands) < 0:
                    result = 0 if py.failed() else _DOES_NOT_APPLY
                    break
            else:
                if op == Op.UNBOX_ITEM:
                    given = py.tuple_item(given, _operand(registers, instruction, 1))
                py.put(registers, target, py.int_value(given))
                if py.get(registers, target) == -1 and py.failed():
                    result = 0
                    break
        instruction += 8 * (HEADER_WORDS + 2 * count)
    for k in range(made):
        py.release(py.get(owned, k))
    return result


@routine
def _play_any(player: int, key: int, registers: int) -> int:
    """Tries the key's recordings in order until one applies, and returns what `_play` does."""
    argument = few_words()
    py.put(argument, 0, key)
    recordings = py.vectorcall(py.tuple_item(player, _FIND), argument, 1, 0)
    if not recordings:
        return 0
    result = _DOES_NOT_APPLY
    for k in range(0 if recordings == py.none() else py.tuple_size(recordings)):
        program = py.bytes_content(py.tuple_item(py.tuple_item(recordings, k), _PROGRAM))
        result = _play(py.tuple_item(player, _READERS), program, registers)
        if result != _DOES_NOT_APPLY:
            break
    py.release(recordings)
    return result


def _replay(player: int, arguments: int, positional: int, keywords: int) -> int:
    registers = register_memory()
    names = keywords if keywords else py.none()
    count = positional + (py.tuple_size(keywords) if keywords else 0)
    key, filled = read_all(py.tuple_item(player, _READERS), arguments, count, names, registers)
    if key == RAISED:
        return 0
    result = _play_any(player, key, registers) if filled else _DOES_NOT_APPLY
    if result == _DOES_NOT_APPLY:
        inputs = py.new_bytes(registers + 8, 8 * max(filled - 1, 0))
        given, four = py.tuple_of(arguments, count), few_words()
        py.put(four, 0, key if filled else py.none())
        py.put(four, 1, inputs)
        py.put(four, 2, given)
        py.put(four, 3, names)
        result = py.vectorcall(py.tuple_item(player, _MISS), four, 4, 0) if inputs and given else 0
        py.release(inputs)
        py.release(given)
    if filled:
        py.release(key)
    return result


def build() -> Part:
    return _replay
