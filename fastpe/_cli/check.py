"""The `fastpe check` command, which prints a table of operations by places, and each failure."""

from __future__ import annotations

from .._check import calls, cells, places


def run() -> int:
    """Returns the exit status, which is 1 if anything failed."""
    columns, broken = places.find()
    failed = [f"{name} does not start\n    {cells.explain(e)}" for name, e in broken.items()]
    print()
    for heading in ([each.library for each in columns], [each.name for each in columns]):
        print(" " * 12, *(f"{word:>8}" for word in heading))
    for operation, its_calls in calls.by_operation().items():
        # Each cell is printed at once, so that a crash of the process shows where it happened.
        print(f"{operation:<12}", end="", flush=True)
        for place in columns:
            found = cells.failures(place, its_calls)
            failed += [f"{operation} on {place.library} {place.name}, {each}" for each in found]
            passed = "ok+grad" if place.backward else "ok"
            print(f" {'FAILED' if found else passed:>8}", end="", flush=True)
        print()
    for each in failed:
        print(f"\nFAILED {each}")
    print(f"\nFailures: {len(failed)}." if failed else "\nEverything agrees with the reference.")
    return int(bool(failed))
