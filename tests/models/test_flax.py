"""A Flax model trains with `add_positional`."""

import pytest

pytestmark = pytest.mark.models


def test_it_learns_only_with_positions():
    from examples import flax_reverse

    assert flax_reverse.train(True) > 0.99 and flax_reverse.train(False) < 0.4
