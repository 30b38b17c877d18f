"""`embed` in place of GPT-2's two lookups, on a left-padded batch and through cached decoding."""

import pytest

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def example():
    from examples import gpt2

    return gpt2


@pytest.fixture(scope="module")
def results(example):
    return example.compare()


def test_same_logits_and_text(example, results):
    assert results["fastpe"].prefill <= example.BOUND
    assert results["fastpe"].decoding <= example.BOUND
    assert results["fastpe"].texts == results["original"].texts


def test_counting_the_padding_fails(results):
    assert results["padding counted"].prefill > 1
    assert results["padding counted"].decoding > 1


def test_forgetting_the_cache_fails_only_in_decoding(example, results):
    assert results["cache forgotten"].prefill <= example.BOUND
    assert results["cache forgotten"].decoding > 1
