"""Runs the user's script in this process, as `python script.py arguments...` would."""

from __future__ import annotations

import runpy
import sys
import traceback
from pathlib import Path


def run(script: str, *arguments: str) -> int:
    """Returns the script's exit status, after printing any error as Python does."""
    if not Path(script).is_file():
        raise FileNotFoundError(f"there is no script {script}: give the path of a Python file")
    before = sys.argv, sys.path
    sys.argv, sys.path = [script, *arguments], [str(Path(script).resolve().parent), *sys.path]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.argv, sys.path = before
    return 0
