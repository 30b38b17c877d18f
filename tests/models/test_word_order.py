"""Training with `PositionalEncoding`, with the hand-written module, and with no encoding."""

import pytest

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def example():
    from examples import word_order

    return word_order


@pytest.fixture(scope="module")
def results(example):
    return example.compare()


def test_loss_curve_matches_the_tutorial_module(example, results):
    assert (results["fastpe"].losses - results["tutorial"].losses).abs().max() <= example.BOUND


def test_the_task_is_learned(results):
    assert results["fastpe"].accuracy > 0.99


def test_no_encoding_fails_the_task(results):
    assert results["none"].accuracy < 0.3
