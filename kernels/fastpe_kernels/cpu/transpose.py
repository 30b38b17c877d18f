"""Copies a matrix between any two layouts, transposing square blocks in registers if it can."""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value, zipped
from .target import vector_bytes
from .vectors import Cpu, prefetch


def build(size: int) -> Part:
    """Return the function that copies a matrix whose elements have `size` bytes."""
    cpu, dtype, side = Cpu(), f"int{8 * size}", min(vector_bytes() // size, 16)

    @cpu.part
    def block(source: Value, source_step: Value, out: Value, out_step: Value) -> None:
        rows = [cpu.load(source + k * source_step, dtype, side) for k in range(side)]
        # A block reads more runs at once than the processor's own prefetcher can follow.
        for k in range(side):
            prefetch(source + k * source_step + 128)
        # Each round moves one bit of an element's row number into its column number.
        for _ in range(side.bit_length() - 1):
            pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
            rows = [half for pair in pairs for half in zipped(*pair).halves()]
        for k, row in enumerate(rows):
            cpu.store(out + k * out_step, row)

    one = cpu.part(lambda source, out: cpu.store(out, cpu.load(source, dtype)))

    def move(
        source: int, source_i: int, source_j: int, out: int, out_i: int, out_j: int, m: int, n: int
    ) -> None:
        """Copy a matrix of m by n elements.

        Element (i, j) lies `source_i * i + source_j * j` bytes into the source, and likewise in
        out.
        """
        if abs(source_i) < abs(source_j):
            source_i, source_j, out_i, out_j, m, n = source_j, source_i, out_j, out_i, n, m
        if source_j == size and out_i == size and min(m, n) >= side:
            for row in range(0, m, side):
                i = min(row, m - side)  # The last blocks overlap their neighbours.
                for column in range(0, n, side):
                    j = min(column, n - side)
                    block(
                        source + i * source_i + j * size,
                        source_i,
                        out + i * size + j * out_j,
                        out_j,
                    )
        else:
            for i in range(m):
                for j in range(n):
                    one(source + i * source_i + j * source_j, out + i * out_i + j * out_j)

    return move
