"""What `fastpe warm` does: find the kernels that some calls can need, and compile them ahead.

`calls.py` or `script.py` makes the calls, `wanted.py` lists their kernels, and `workers.py`
compiles those. `tuning.py` is the search of `--tune`.
"""
