"""Times each special walk and store policy of the CPU kernel against the general one.

    python bench/walks.py

A form earns its code if it saves 5% of the time or more on some shape. The table has the general
form's time divided by the special one's, from rounds that alternate between the two.
"""

import statistics
import timeit
from unittest import mock

import torch

import fastpe
from fastpe._benchmark import report
from fastpe_kernels import memo
from fastpe_kernels.cpu import policies, schedule

_loop_config, _beyond_cache = schedule.loop_config, policies.beyond_cache


def _loops(**changes):
    changed = lambda *given: _loop_config(*given)._replace(**changes)  # noqa: E731
    return mock.patch.object(schedule, "loop_config", changed)


def _policy(**changes):
    changed = lambda fresh: _beyond_cache(fresh)._replace(**changes)  # noqa: E731
    return mock.patch.object(policies, "beyond_cache", changed)


def _call(function, *shape, swap=None, out=False, **how):
    def make():
        x = torch.rand(shape) if swap is None else torch.rand(shape).transpose(*swap)
        target = torch.empty(x.shape) if out else None
        return lambda: function(x, out=target, **how)

    return f"{function.__name__} {'x'.join(map(str, shape))}{' out=' * out}", make


add, rotate = fastpe.add_positional, fastpe.apply_rotary
_LARGE = [_call(add, 8, 4096, 1024, out=True), _call(add, 13, 2016, 1000)]
_ELEMENTWISE = mock.patch.object(schedule, "TILED_BYTES", 1 << 60)
#: For each form, how to turn it off, and calls that take it.
FORMS = {
    "four rows at once, in a small job": (
        _loops(unroll=1),
        [_call(rotate, 1, 32, 1, 128), _call(add, 4, 1, 512), _call(rotate, 1, 14, 19, 80)],
    ),
    "four rows at once": (_loops(unroll=1), [_call(add, 8, 128, 768), _call(add, 1, 701, 500)]),
    "two or three rows left over": (
        _loops(ragged=False),
        [_call(add, 2, 1024, 512), _call(add, 7, 384, 300)],
    ),
    "one phase for a pair": (_loops(paired=False), [_call(add, 1, 512, 768)]),
    "prefetch over gaps": (
        _loops(hops=False),
        [_call(rotate, 1, 4096, 32, 128, swap=(1, 2)), _call(rotate, 2, 701, 14, 80, swap=(1, 2))],
    ),
    "heads in memory order": (
        mock.patch.object(schedule, "IN_ORDER_BYTES", 1 << 60),
        [_call(rotate, 1, 4096, 32, 128, seq_axis=1), _call(rotate, 3, 701, 14, 80, seq_axis=1)],
    ),
    "channels first": (_ELEMENTWISE, [_call(add, 16, 384, 1500, channel_axis=1)]),
    "channels first, given positions": (
        _ELEMENTWISE,
        [_call(add, 16, 384, 1500, channel_axis=1, positions=torch.arange(1500))],
    ),
    "staged tiles": (_ELEMENTWISE, [_call(add, 8, 256, 1001, swap=(1, 2), out=True)]),
    "streaming stores": (_policy(streams=0), _LARGE),
    "prefetch": (_policy(prefetch_bytes=0), _LARGE),
    "row by row, on Zen 3 and Skylake": (_policy(row_by_row=0), _LARGE),
}


def _seconds(call, number):
    memo.forget()
    call()
    return min(timeit.repeat(call, number=number, repeat=3)) / number


def gain(without, call, rounds=9):
    number, ratios = max(1, int(0.003 / _seconds(call, 3))), []
    for _ in range(rounds):
        special = _seconds(call, number)
        with without:
            ratios.append(_seconds(call, number) / special)
    return statistics.median(ratios)


if __name__ == "__main__":
    rows = [["form", "call", "gain"]]
    for name, (without, calls) in FORMS.items():
        rows += [[name, label, f"{gain(without, make()):.2f}"] for label, make in calls]
    print(report.columns(rows))
