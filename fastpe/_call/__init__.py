"""Describes what a caller asked for: the operations, the request and the rules it must obey."""
