"""What was asked: the table of operations, the request and the rules that it must obey."""
