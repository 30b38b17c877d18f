"""Turns a tape into a program that the interpreter can run.

A tape holds all that Python did, in the order in which it did it. The assembler folds constants,
drops repeated and unused values, and moves guards to the front, so that a program that does not
apply to a call fails early. For example, with traced inputs n and width:

    recorded                        assembled
    t0 = bytearray(n * width)       guard width == 8
    guard n * width < 100           guard (n * 8) < 100
    guard width == 8                t0 = bytearray((n * 8))

Here n * 8 is computed only once. `program.py` describes the format.
"""

from __future__ import annotations

import struct

from .program import ARRAY_WORDS, MAX_OPERANDS, REGISTERS, Op, Recording
from .tape import Node, Tape, Traced, TracedObject, TracedReal, bits_of

_GUARDS = (Op.EQUAL, Op.LESS, Op.EQUAL_REAL, Op.LESS_REAL)

#: An instruction's operand is a register and a constant, which are added.
_Operand = tuple[int, int]


def word_of(value: object) -> int:
    """Returns the word that a register holds for an int or a float."""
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
        #: By the id of a node, whether its value is known only after some call has been made.
        self.needs_call = {id(step): True for step in tape.steps if step.op not in _GUARDS}
        self.fits = True

    def depends_on_a_call(self, node: object) -> bool:
        if not isinstance(node, Node):
            return False
        if id(node) not in self.needs_call:
            self.needs_call[id(node)] = any(map(self.depends_on_a_call, node.operands))
        return self.needs_call[id(node)]

    def emit(self, op: Op, operands: list[_Operand], results: int = 1) -> int:
        """Appends an instruction, and returns the first register of its results."""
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

    def over_template(self, words: list[_Operand]) -> list[_Operand]:
        """Returns the operands of a `PACK`. Most words are constants, which are copied together."""
        template = struct.pack(f"{len(words)}q", *(word for _, word in words))
        self.kept.append(template)
        varying = (each for k, word in enumerate(words) if word[0] for each in ((0, k), word))
        return [(0, id(template)), *varying]

    def operand(self, node: object) -> _Operand:
        """Returns the operand that holds a node's value, after emitting any code that it needs."""
        if not isinstance(node, Node):
            return 0, word_of(node)
        found = self.operands.get(id(node))
        if found is None:
            operands = [self.operand(each) for each in node.operands]
            if node.op and any(register for register, _ in operands):
                operands = self.over_template(operands) if node.op is Op.PACK else operands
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
        """Emits a call, a read or a guard, leaving out any guard that can no longer fail."""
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
    """Returns whether the step is a guard that an input equals a constant."""
    if step.op is not Op.EQUAL or not step.value:
        return False
    left, right, _ = step.operands
    return isinstance(left, Traced) and left.op is None and not isinstance(right, Node)


def assemble(tape: Tape, result: TracedObject) -> Recording | None:
    """Returns the tape's recording, or None if it is too large for the interpreter."""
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
    """Returns the tape's inputs as native code should have read them, to check that it did."""
    words = [
        word_of(node.value) if isinstance(node, Traced | TracedReal) else id(node.value)
        for node in tape.inputs
    ]
    return struct.pack(f"{len(words)}q", *words)
