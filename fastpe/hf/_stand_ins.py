"""The tuples that patched models of release 3342295 hold, kept only so that those still load."""

from collections import namedtuple

Ways = namedtuple("Ways", "by_function table_count")
Way = namedtuple("Way", "match widens always_widens")
Match = namedtuple("Match", "arrangement rotary deinterleaves partial movable_heads columns")
Arrangement = namedtuple("Arrangement", "positions inputs")
