"""The benchmark, which times fastpe against its peers: other ways to get the same result.

`settings` lists what to measure, `cases` builds the inputs and the competing calls for each
setting, `timing` measures them, and `report` stores and prints the results.
"""
