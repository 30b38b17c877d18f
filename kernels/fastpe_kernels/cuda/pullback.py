"""The kernel for the gradient of points: a thread sums over all the columns of one point."""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value, constant
from ..parts.combine import Combine, Rows
from ..parts.encoder import Encoder
from ..parts.tokens import Token, Tokens
from ..plan import Variant
from . import arguments, assignment, primitives
from .arguments import Arguments, Form

Sums = tuple[Value, ...]  # one for each coordinate


def build(variant: Variant, form: Form, gpu: primitives.Gpu) -> Part:
    lanes = arguments.lanes(variant, form)
    encoder, combine = Encoder(gpu, variant, 1), Combine(gpu, variant, lanes)

    @gpu.part
    def begin(a: Arguments, thread: Value) -> tuple[Rows, Token, Sums]:
        _, at, _ = assignment.assign(gpu, a, thread)
        zeros = (constant(0, "float64"),) * variant.coordinates
        return combine.rows(a, at), Tokens(gpu, variant).locate(a, at, None), zeros

    @gpu.part
    def pull(a: Arguments, rows: Rows, token: Token, column: Value, sums: Sums) -> Sums:
        # Lane by lane, so that the order of the sum does not depend on the gradient's alignment.
        for lane, gradient in enumerate(combine.fetch(a, rows, column)[0].each()):
            columns = encoder.columns(a, column + lane)
            sums = tuple(combine.pull([gradient], encoder.value(a, columns, token), columns, sums))
        return sums

    thread_number, finish = gpu.part(primitives.thread_number), gpu.part(combine.finish_pull)

    def fastpe_pullback(a: Arguments) -> None:
        thread = thread_number()
        if thread >= a.threads.total:
            return
        rows, token, sums = begin(a, thread)
        column = 0
        while column < a.row.width:
            sums = pull(a, rows, token, column, sums)
            column += lanes
        finish(a, rows, sums)

    return fastpe_pullback
