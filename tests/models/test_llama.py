"""`fastpe.hf.patch` on a pretrained Llama: generation, training and far positions."""

import copy

import pytest
import torch

import fastpe

pytestmark = pytest.mark.models
peft, llama = map(pytest.importorskip, ("peft", "examples.llama"))


@pytest.fixture(scope="module")
def both():
    plain, ids = llama.load()
    patched = copy.deepcopy(plain)
    fastpe.hf.patch(patched)
    return patched, plain, ids


def test_the_same_tokens_and_logits(both):
    *models, ids = both
    how = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "output_logits": True}
    ours, theirs = (each.generate(ids, **how, return_dict_in_generate=True) for each in models)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-3)


def test_three_lora_steps_have_the_same_losses(both):
    *models, ids = both

    def losses(model):
        torch.manual_seed(0)
        adapter = peft.LoraConfig(target_modules=["q_proj", "k_proj"])
        model = peft.get_peft_model(copy.deepcopy(model), adapter)
        optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3)
        for _ in range(3):
            optimiser.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimiser.step()
            yield loss.item()

    ours, theirs = (list(losses(each)) for each in models)
    assert ours == pytest.approx(theirs, abs=1e-4) and ours[2] < ours[0] - 0.01


def test_only_the_patched_logits_stay_still(tmp_path):
    own, patched = llama.main(tmp_path / "drift.png").values()
    assert max(patched) < 1e-3 < 0.1 < own[-1]
