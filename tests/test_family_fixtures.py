"""The fixtures themselves: a test on a model that ignores its image would prove nothing."""

import pytest
import torch
from families import ALL, VISION, make_family
from PIL import Image
from tiny import sample_ids
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor


@pytest.mark.parametrize("family", ALL)
def test_loads_whole_and_sees_the_image(tmp_path, family):
    loader = AutoModelForImageTextToText if family in VISION else AutoModelForCausalLM
    model, info = loader.from_pretrained(make_family(tmp_path, family), output_loading_info=True)
    assert not info["missing_keys"]
    assert all(key.startswith(("mtp.", "model.layers.2.")) for key in info["unexpected_keys"])
    assert model(torch.tensor([sample_ids()])).logits.isfinite().all()
    if family not in VISION:
        return
    processor = AutoProcessor.from_pretrained(tmp_path)
    logits = []
    for colour in ("red", "blue"):
        image = {"type": "image", "image": Image.new("RGB", (400, 300), colour)}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]
        inputs = processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert 0 < (inputs.input_ids == model.config.image_token_id).sum() <= 64
        logits.append(model(**inputs.to(model.dtype)).logits[0, -1])
    assert (logits[0] - logits[1]).abs().max() > 0.2
