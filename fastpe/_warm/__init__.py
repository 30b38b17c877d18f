"""What `fastpe warm` does: find the kernels that some calls can need, and compile them ahead.

The calls come from `_cases.py` or from `script.py`. `wanted.py` lists their kernels, and
`workers.py` compiles those. `tuning.py` is the search of `--tune`.
"""
