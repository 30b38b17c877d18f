"""The kernel for the gradient of points: a thread sums over all the columns of one point."""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value, constant
from ..parts.combine import Combine, Rows
from ..parts.encoder import Encoder
from ..parts.tokens import Token, TokenReader
from ..plan import Cursor, Variant
from . import arguments, assignment, deferred, primitives
from .arguments import Arguments, KernelConfig

#: A point's running sums, one for each of its coordinates.
Sums = tuple[Value, ...]


def build(variant: Variant, config: KernelConfig, gpu: primitives.Gpu) -> Part:
    lanes = arguments.lanes(variant, config)
    encoder, combine = Encoder(gpu, variant, 1), Combine(gpu, variant, lanes)

    @gpu.part
    def begin(a: Arguments, at: Cursor) -> tuple[Rows, Token, Sums]:
        zeros = (constant(0, "float64"),) * variant.coordinates
        return combine.rows(a, at), TokenReader(gpu, variant).locate(a, at, None), zeros

    @gpu.part
    def accumulate_vjp(a: Arguments, rows: Rows, token: Token, column: Value, sums: Sums) -> Sums:
        # The terms are added lane by lane, so that the order of the sum does not depend on the
        # gradient's alignment.
        for lane, gradient in enumerate(combine.fetch(a, rows, column)[0].each()):
            columns = encoder.columns(a, column + lane)
            [[slope]] = encoder.values(a, columns, token)
            sums = tuple(combine.accumulate_vjp([gradient], slope, columns, sums))
        return sums

    assign = gpu.part(
        lambda a: assignment.assign(gpu, *assignment.own_arguments(a, config), variant, config)
    )
    finish = gpu.part(combine.finish_vjp)
    resolve = gpu.part(lambda a: deferred.resolve(gpu, variant, a))

    def fastpe_pullback(a: Arguments) -> None:
        has_work, _, at, _ = assign(a)
        if not has_work:
            return
        a = resolve(a)
        rows, token, sums = begin(a, at)
        column = 0
        while column < a.row.width:
            sums = accumulate_vjp(a, rows, token, column, sums)
            column += lanes
        finish(a, rows, sums)

    return fastpe_pullback
