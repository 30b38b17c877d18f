"""What each thread of a job runs: it claims chunks of the work until none is left."""

from __future__ import annotations

from ..dsl.machine import Part
from . import vectors
from .job import PROGRESS, Job

#: Scratch memory up to this size goes on the stack, because it is not worth a malloc.
_STACK_BYTES = 24 << 10


def worker(cpu: vectors.Cpu, run: Part, begin: Part | None = None) -> Part:
    """Return a kernel that calls `run(a, chunk, first item, end, scratch)` for each chunk.

    Before its first chunk, a thread calls `begin(a, scratch)` to set up its scratch memory.
    """
    read, prepare = cpu.part(lambda job: cpu.record(job, Job)), begin or cpu.part(lambda a, b: None)
    allocate, release = cpu.part(vectors.allocate), cpu.part(vectors.release)
    on_stack = cpu.part(lambda: vectors.stack(_STACK_BYTES // 8))
    count_up = cpu.part(vectors.count_up)
    float_mode, set_float_mode = cpu.part(vectors.float_mode), cpu.part(vectors.set_float_mode)
    ask = cpu.part(lambda function: vectors.invoke(function, result="int32"))

    def work(job: int) -> None:
        a = read(job)
        items, chunks = a.schedule.items, a.schedule.chunks
        # Each of torch's threads starts on the chunk with its own number. Torch gives it the same
        # share of a tensor, so its cache may already hold that data.
        team_size = ask(a.team.get_num_threads) if a.team.get_num_threads else 0
        chunk = ask(a.team.get_thread_num) if team_size else count_up(job + PROGRESS.claimed)
        if chunk >= chunks:
            return
        small = a.schedule.scratch + 64 <= _STACK_BYTES
        memory = on_stack() if small else allocate(a.schedule.scratch + 64)
        if memory == 0:
            return  # The chunk stays unfinished, and the caller then raises MemoryError.
        scratch, own_mode = (memory + 63) & -64, float_mode() if a.team.parallel else 0
        if a.team.parallel:
            set_float_mode(a.team.float_mode)
        prepare(a, scratch)
        while chunk < chunks:
            run(a, chunk, items * chunk // chunks, items * (chunk + 1) // chunks, scratch)
            # This is a locked instruction, so it also completes any pending streaming stores.
            count_up(job + PROGRESS.finished)
            if chunks <= team_size:
                break
            chunk = team_size + count_up(job + PROGRESS.claimed)
        if a.team.parallel:
            set_float_mode(own_mode)
        if not small:
            release(memory)

    return work
