"""A tape to a program: constants folded, repeats and unused values dropped, guards first."""

from __future__ import annotations

import struct

from .program import ARRAY_WORDS, MAX_OPERANDS, REGISTERS, Op, Recording
from .tape import Node, Tape, Traced, TracedObject, TracedReal, bits_of

_GUARDS = (Op.EQUAL, Op.LESS, Op.EQUAL_REAL, Op.LESS_REAL)

_Operand = tuple[int, int]  # a register and a constant


def word_of(value: object) -> int:
    """What a register holds for a number."""
    if isinstance(value, float):
        return bits_of(value)
    assert isinstance(value, int)
    return value


class _Assembler:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.kept = tape, list(tape.kept)
        self.words: list[int] = []
        self.registers = 1 + len(tape.inputs)
        self.operands = {id(node): (1 + k, 0) for k, node in enumerate(tape.inputs)}
        #: Registers that a guard has shown to equal a constant, or another register.
        self.equal: dict[int, _Operand] = {}
        self.emitted: dict[tuple[object, ...], int] = {}
        self.asks = {id(step): True for step in tape.steps if step.op not in _GUARDS}
        self.fits = True

    def depends_on_a_call(self, node: object) -> bool:
        if not isinstance(node, Node):
            return False
        if id(node) not in self.asks:
            self.asks[id(node)] = any(map(self.depends_on_a_call, node.operands))
        return self.asks[id(node)]

    def emit(self, op: Op, operands: list[_Operand], results: int = 1) -> int:
        register, self.registers = self.registers, self.registers + results
        self.fits &= len(operands) <= MAX_OPERANDS and self.registers + ARRAY_WORDS <= REGISTERS
        self.words += (op, register, len(operands))
        for operand in operands:
            self.words += operand
        return register

    def emit_once(self, op: Op, operands: list[_Operand], results: int = 1) -> int:
        if (key := (op, *operands)) not in self.emitted:
            self.emitted[key] = self.emit(op, operands, results)
        return self.emitted[key]

    def operand(self, node: object) -> _Operand:
        """Emits whatever has yet to be computed for it."""
        if not isinstance(node, Node):
            return 0, word_of(node)
        found = self.operands.get(id(node))
        if found is None:
            operands = [self.operand(each) for each in node.operands]
            if node.op and any(register for register, _ in operands):
                found = self.emit_once(node.op, operands), 0
            elif isinstance(node, TracedObject):
                self.kept.append(node.value)
                found = 0, id(node.value)
            else:
                found = 0, word_of(node.value)
            self.operands[id(node)] = found
        while found[0] in self.equal:
            found = self.equal[found[0]]
        return found

    def step(self, node: Node) -> None:
        assert node.op is not None
        operands = [self.operand(each) for each in node.operands]
        if node.op is Op.CALL:
            self.operands[id(node)] = self.emit(node.op, operands), 0
        elif node.op is Op.READ:
            words = self.tape.read_into[id(node)]
            first = self.emit(node.op, operands, len(words))
            self.operands |= {id(word): (first + k, 0) for k, word in enumerate(words)}
        else:
            earlier, later = sorted(operands[:2])
            if later[0] and (earlier != later or node.op not in (Op.EQUAL, Op.LESS)):
                self.emit_once(node.op, operands, 0)
                if node.op is Op.EQUAL and node.value:
                    self.equal[later[0]] = earlier


def _fixes_an_input(step: Node) -> bool:
    if step.op is not Op.EQUAL or not step.value:
        return False
    left, right, _ = step.operands
    return isinstance(left, Traced) and left.op is None and not isinstance(right, Node)


def assemble(tape: Tape, result: TracedObject) -> Recording | None:
    """None if it is too large for the interpreter."""
    assembler = _Assembler(tape)
    # A program that does not apply should say so soon, and before it has called anything.
    order = sorted(
        tape.steps, key=lambda s: (assembler.depends_on_a_call(s), not _fixes_an_input(s))
    )
    for step in order:
        assembler.step(step)
    assembler.emit(Op.RETURN, [assembler.operand(result), (0, 0)], 0)
    words = assembler.words
    if not assembler.fits or max(map(abs, words)) > 1 << 63 or 1 << 63 in words:
        return None
    return Recording(struct.pack(f"{len(words)}q", *words), tuple(assembler.kept))


def packed_inputs(tape: Tape) -> bytes:
    """As native code should have read them."""
    words = [
        word_of(node.value) if isinstance(node, Traced | TracedReal) else id(node.value)
        for node in tape.inputs
    ]
    return struct.pack(f"{len(words)}q", *words)
