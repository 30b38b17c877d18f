"""Our own thread pool, for a process in which torch's threads cannot be used.

The pool's threads, called helpers, are native code and never touch Python. So a whole job starts
and finishes inside one native call, with no need for the GIL.

For example, to run a job on four threads, `_parallel` offers it to three helpers and then runs it
too. When it finds no work left, it takes back any offer that has not been accepted, and waits for
the helpers that did accept. The kernel claims its work in chunks, so the job gets done however many
helpers join in. A helper moves between these states:

    watching -> offered -> running -> watching
    watching -> asleep -> offered                # if no offer comes for a while
    offered -> watching                          # if the offer is taken back

Only one call can use the pool at a time. A second call runs its job on its own thread alone.
"""

from __future__ import annotations

from ..dsl.machine import Part
from . import cpython as py
from . import vectors
from .cpython import cpu
from .routines import routine
from .threads import HELPER, HELPER_BYTES, POOL

_WATCHING, _ASLEEP, _OFFERED, _RUNNING = range(4)
#: A waiting thread spins this many times, for 50 to 200 us, before it sleeps. Waking a sleeping
#: thread takes about 40 us.
_SPINS = 4000

exchange, replace_if = cpu.part(vectors.exchange), cpu.part(vectors.replace_if)
observe, pause = cpu.part(vectors.observe), cpu.part(vectors.pause)
invoke = cpu.part(lambda kernel, job: vectors.invoke(kernel, job))
load, store = py.loader("int64"), cpu.part(cpu.store)


@routine
def _spin_while(state: int, value: int) -> bool:
    """Wait briefly for the word at `state` to change, and return whether it still holds `value`."""
    for _ in range(_SPINS):
        if observe(state) != value:
            return False
        pause()
    return True


def _helper_loop(helper: int) -> None:
    state = helper + HELPER.state
    while True:
        if _spin_while(state, _WATCHING) and replace_if(state, _WATCHING, _ASLEEP):
            py.lock(load(helper + HELPER.wake), 1)
        if replace_if(state, _OFFERED, _RUNNING):
            invoke(load(helper + HELPER.kernel), load(helper + HELPER.job))
            exchange(state, _WATCHING)
            py.unlock(load(helper + HELPER.done))


@routine
def _start(pool: int, helper: int) -> bool:
    """Create a helper's locks and start its thread. Return whether that succeeded."""
    for field in (HELPER.wake, HELPER.done):
        if not load(helper + field):
            store(helper + field, py.new_lock())
            if not load(helper + field):
                return False
            py.lock(load(helper + field), 1)
    # Only the low 32 bits of the result are read. A failure sets all the bits of an unsigned long,
    # and no thread's identifier ends in 32 ones.
    return py.start_thread(load(pool + POOL.help), helper) != -1


def _parallel(kernel: int, job: int, size: int, pool: int) -> None:
    if not replace_if(pool + POOL.busy, 0, 1):
        invoke(kernel, job)
        return
    first, started = pool + HELPER_BYTES, load(pool + POOL.started)
    while started < size - 1 and _start(pool, first + started * HELPER_BYTES):
        started += 1
    store(pool + POOL.started, started)
    helpers = range(first, first + min(started, size - 1) * HELPER_BYTES, HELPER_BYTES)
    for helper in helpers:
        store(helper + HELPER.kernel, kernel)
        store(helper + HELPER.job, job)
        if exchange(helper + HELPER.state, _OFFERED) == _ASLEEP:
            py.unlock(load(helper + HELPER.wake))
    invoke(kernel, job)
    for helper in helpers:
        if not replace_if(helper + HELPER.state, _OFFERED, _WATCHING):
            _spin_while(helper + HELPER.state, _RUNNING)
            py.lock(load(helper + HELPER.done), 1)
    exchange(pool + POOL.busy, 0)


def build(helper: bool) -> Part:
    return _helper_loop if helper else _parallel
