"""Tiny random checkpoints made of the real model and processor classes."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_CORPUS = [
    "User: Name the shape. Describe it in one word. Assistant: user assistant system",
    "a red circle, a blue square, a green triangle, an orange ring. What color is the shape? Answer: red",
]
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,  # large enough for positions and pixels to matter
}
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_UTTERANCES = (
    "<|im_start|>{% for turn in messages %}User:{{ '' if turn.content[0].type == 'image' else ' ' }}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def tokenizer(specials, eos):
    """Byte-level BPE whose pad token is its EOS."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    )
    bpe.add_special_tokens(specials)
    return tf.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=eos, pad_token=eos)


def _text_config(words, **more):
    ids = {"vocab_size": len(words), "bos_token_id": None, "eos_token_id": words.eos_token_id, "pad_token_id": None}
    return {**_TEXT, **ids, **more}


def qwen2_vl():
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *marks], "<|im_end|>")
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = tf.Qwen2VLConfig(
        text_config=_text_config(words, rope_parameters=rope),
        vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.2},
        **dict(zip(names, words.convert_tokens_to_ids(marks), strict=True)),
    )
    images = tf.Qwen2VLImageProcessor(min_pixels=28 * 28, max_pixels=112 * 112)
    processor = tf.Qwen2VLProcessor(images, words, tf.Qwen2VLVideoProcessor(), chat_template=_CHATML)
    return tf.Qwen2VLForConditionalGeneration(config), processor


def smolvlm():
    marks = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
    words = tokenizer(["<|im_start|>", *marks], "<end_of_utterance>")
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.Idefics3Config(
        text_config=_text_config(words, model_type="llama"),
        vision_config={**vision, "image_size": 64, "patch_size": 16, "initializer_range": 0.2},
        scale_factor=2,
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    processor = tf.Idefics3Processor(images, words, image_seq_len=4, chat_template=_UTTERANCES)
    return tf.Idefics3ForConditionalGeneration(config), processor


def smollm2():
    words = tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], "<|im_end|>")
    words.chat_template = _CHATML
    return tf.LlamaForCausalLM(tf.LlamaConfig(**_text_config(words, tie_word_embeddings=True))), words


FAMILIES = {"smollm2": smollm2, "qwen2_vl": qwen2_vl, "smolvlm": smolvlm}


def save(family, folder, seed=0):
    torch.manual_seed(seed)
    for part in FAMILIES[family]():
        part.save_pretrained(folder)
    return folder
