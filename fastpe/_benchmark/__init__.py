"""fastpe beside its peers: one table of cases for the command, the suites and the report."""
