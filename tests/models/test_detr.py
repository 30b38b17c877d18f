"""DETR's padded position encoding, in the pretrained model."""

import pytest

pytestmark = pytest.mark.models


def test_the_same_boxes_on_a_padded_batch(tmp_path):
    from examples import detr

    differences, (first, second) = detr.main(tmp_path / "boxes.png")
    assert differences["fastpe"] < 1e-4 and differences["padding counted"] > 0.05
    assert "cat" in first and "cup" in second
