"""The benchmark, which times fastpe against its peers: other ways to get the same result.

`catalog` lists what can be measured, `builtin` builds the inputs and the competing calls, `timing`
measures them, and `report` stores and prints the results.
"""
