"""Each family's embedding of one item, by its own library alone."""

import open_clip
import torch
import transformers as tf
from peft import PeftModel
from torch.nn.functional import normalize

ENCODERS = ["qwen3_embedding", "minilm"]
DUAL = ["clip", "siglip", "open_clip"]
TEXT_ONLY = ["smollm2", "deepseek_v3", "qwen2_moe", "gpt2", "qwen3", *ENCODERS]


def plain_embedder(family, folder, adapter=None):
    """A function from an item to its unit vector, with no instruction, and with stock peft for the adapter."""
    if family == "open_clip":
        model, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
        tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
    else:
        auto = tf.AutoModelForCausalLM if family in TEXT_ONLY else tf.AutoModelForImageTextToText
        model = (tf.AutoModel if family in ENCODERS + DUAL else auto).from_pretrained(folder)
        processor = (tf.AutoTokenizer if family in TEXT_ONLY else tf.AutoProcessor).from_pretrained(folder)
    if adapter:
        PeftModel.from_pretrained(model, adapter)
    model.eval()

    def towers(item):
        text = " ".join(part for part in item.parts if isinstance(part, str))
        images = [picture.decode() for picture in item.pictures]
        if family == "open_clip":
            words = text and [model.encode_text(tokenizer([text]))]
            pictures = images and [model.encode_image(torch.stack([transform(image) for image in images]))]
        else:
            padding = {"padding": "max_length", "max_length": 64} if family == "siglip" else {}
            ids = processor.tokenizer([text], return_tensors="pt", **padding).input_ids
            words = text and [model.get_text_features(ids).pooler_output]
            pictures = images and [
                model.get_image_features(**processor(images=images, return_tensors="pt")).pooler_output
            ]
        return sum(normalize(normalize(side).mean(0), dim=0) for side in [*words, *pictures])

    def encoder(item):
        states = model(**processor([item.text], return_tensors="pt")).last_hidden_state[0]
        return states.mean(0) if family == "minilm" else states[-1]

    def chat(item):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part.decode()}
            for part in item.parts
        ]
        options = {"processor_kwargs": {"do_image_splitting": False}} if "smolvlm" in family else {}
        turn = [{"role": "user", "content": item.text if family in TEXT_ONLY else content}]
        inputs = processor.apply_chat_template(
            turn, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
        )
        return model.base_model(**inputs).last_hidden_state[0, -1]

    vector = towers if family in DUAL else encoder if family in ENCODERS else chat
    return torch.no_grad()(lambda item: normalize(vector(item), dim=0))
