"""`apply_rotary` in place of Llama's rotation, through prefill and cached decoding."""

import pytest

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def example():
    from examples import llama

    return llama


@pytest.fixture(scope="module", params=["pretrained", "seeded"])
def results(example, request):
    name, model, tokenizer = example.load() if request.param == "pretrained" else example.seeded()
    if request.param == "pretrained" and name != example.MODEL:
        pytest.skip(f"{example.MODEL} did not download, so only the seeded model is tested")
    return example.compare(model, tokenizer)


def test_same_logits_and_greedy_text(example, results):
    assert results["fastpe"].prefill <= example.BOUND
    assert results["fastpe"].decoding <= example.BOUND
    assert results["fastpe"].tokens == results["original"].tokens


def test_the_wrong_layout_fails(example, results):
    assert results["wrong layout"].prefill > 100 * example.BOUND
    assert results["wrong layout"].decoding > 100 * example.BOUND
    assert results["wrong layout"].tokens != results["original"].tokens


def test_says_so_when_the_model_does_not_download(example, monkeypatch, capsys):
    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(example.LlamaForCausalLM, "from_pretrained", offline)
    example.main()
    printed = capsys.readouterr()
    assert printed.out.startswith("a small seeded Llama")
    assert "did not download" in printed.err
