"""The built-in function `run(jobs)`, which runs one or more `Job`s that are packed as bytes.

A job's threads start and finish inside this one native call. So no Python signal handler can run
while they work, and free an array that they are writing.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value
from ..plan import flatten, offsets_in
from . import cpython as py
from . import vectors
from .cpython import cpu
from .job import PROGRESS, Job, ThreadTeam

_JOB_WORDS = len(list(flatten(offsets_in(Job))))


def build() -> Part:
    @cpu.part
    def unpack(packed: Value) -> tuple[Value, Value, Value, ThreadTeam]:
        """Return the address of a copy of the job, and its chunk count, kernel and thread team.

        The threads count their progress inside the job, so they must not get the original bytes.
        """
        copy, job = vectors.stack(_JOB_WORDS), cpu.record(packed, Job)
        cpu.store(copy, cpu.load(packed, "int64", _JOB_WORDS))
        cpu.store(copy + offsets_in(Job).team.float_mode, vectors.float_mode())
        return copy, job.schedule.chunks, job.kernel, job.team

    run_here = cpu.part(lambda kernel, job: vectors.invoke(kernel, job))
    run_parallel = cpu.part(
        lambda team, kernel, job: vectors.invoke(
            team.parallel, kernel, job, team.size, team.context
        )
    )

    def run(_state: int, arguments: int, _count: int, _names: int) -> int:
        packed = py.get(arguments, 0)
        first = py.bytes_content(packed)
        for address in range(first, first + py.bytes_size(packed), 8 * _JOB_WORDS):
            job, chunks, kernel, team = unpack(address)
            thread = py.release_gil() if team.releases_gil else 0
            if team.parallel:
                run_parallel(team, kernel, job)
            else:
                run_here(kernel, job)
            if team.releases_gil:
                py.take_gil(thread)
            if py.get(job + PROGRESS.finished, 0) != chunks:
                return py.out_of_memory()
        return py.new_int(0)

    return run
