"""What `fastpe check` runs: some calls, the places to run them in, and the right answers.

It must work on a user's machine, so it needs only NumPy and imports nothing from the tests.
"""
