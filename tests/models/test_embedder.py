import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from project.models.embedder import embed, pool
from tests.helpers import VISION_FAMILIES, add_lora, mixed_items, relative_error

POOLINGS = ["last", "mean", "cls"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_row_alone_equals_that_row_in_a_mixed_batch(backbone_of, family, pooling, side):
    backbone = add_lora(backbone_of(family))
    backbone.collator.tokenizer.padding_side = side
    items = [backbone.collator.prepare(item, "Describe it.") for item in mixed_items()]
    for item, together in zip(items, embed(backbone, items, pooling), strict=True):
        assert relative_error(together, embed(backbone, [item], pooling)[0]) < 1e-5


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_hidden_states_equal_a_plain_transformers_forward(checkpoint, backbone_of, family):
    backbone = backbone_of(family)
    model = AutoModelForImageTextToText.from_pretrained(checkpoint(family))
    processor = AutoProcessor.from_pretrained(checkpoint(family))
    options = {"do_image_splitting": False} if family == "smolvlm" else {}
    hidden, mask = backbone([backbone.collator.prepare(item) for item in mixed_items()])
    for item, states, real in zip(mixed_items(), hidden, mask.bool(), strict=True):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in item.parts
        ]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [[picture.decode() for picture in item.pictures]] if item.pictures else None
        inputs = processor(text=[text], images=images, return_tensors="pt", **options)
        assert relative_error(states[real], model(**inputs, output_hidden_states=True).hidden_states[-1][0]) < 1e-5


@pytest.mark.parametrize(("pooling", "expected"), [("last", [0, 1]), ("cls", [1, 0]), ("mean", [0.6, 0.8])])
def test_pooling_reads_real_tokens_on_either_side_of_the_padding(pooling, expected):
    first, last, padding = [3.0, 0.0], [0.0, 4.0], [torch.nan, 9.0]
    hidden = torch.tensor([[first, last, padding], [padding, first, last]])
    pooled = pool(hidden, torch.tensor([[1, 1, 0], [0, 1, 1]]), pooling)
    assert pooled.tolist() == [pytest.approx(expected)] * 2
