"""Loading a base model and its processor with transformers."""

import difflib
import math
from functools import reduce
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from project.data.settings import CollatorSettings
from project.errors import UserError
from project.models.settings import Profile
from project.models.source import Source, download_error


def load_model(source: Source, profile: Profile, dtype: torch.dtype) -> Any:
    auto = AutoModelForImageTextToText if profile.vision_tower else AutoModelForCausalLM
    model, report = _from_pretrained(auto, source, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True)
    if absent := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
        raise UserError(
            f"{source.path} lacks {len(absent)} of the weights that its config describes, such as {absent[0]}, "
            "and they would be random. Set backbone.path to a whole checkpoint."
        )
    modules = [name for name, _ in model.named_modules()]
    for path, part in profile.paths().items():
        if path not in modules:
            near = difflib.get_close_matches(path, modules, n=1, cutoff=0)[0]
            raise UserError(f"model_profile.{part} is {path}, but {source.path} has no such module. Is it {near}?")
    return model.requires_grad_(False)


def load_processor(source: Source, profile: Profile, collator: CollatorSettings, config: Any) -> Any:
    """The checkpoint's processor, sized as the collator's settings say."""
    processor = _from_pretrained(AutoProcessor if profile.vision_tower else AutoTokenizer, source)
    processor.chat_template = processor.chat_template or getattr(processor, "tokenizer", processor).chat_template
    if not processor.chat_template:
        raise UserError(f"{source.path} has no chat template. Set backbone.path to an instruction-tuned checkpoint.")
    settings = dict(collator.processor)
    if collator.image_size and collator.sizing:
        step = token_side(collator, config)
        if collator.image_size < step:
            raise UserError(
                f"collator.image_size is {collator.image_size}, but one image token covers {step} pixels a side. "
                f"Set it to {step} or more."
            )
        across = collator.image_size // step
        sizes = {"side": across * step, "area": collator.image_size**2, "tokens": across**2}
        settings |= {path: sizes[measure] for path, measure in collator.sizing.items()}
    for path, value in settings.items():
        _assign(processor, path, value)
    return processor


def token_side(collator: CollatorSettings, config: Any) -> int:
    """The side, in pixels, of the square that one image token covers."""
    return math.prod(_follow(config, path) for path in collator.token_side)


def _from_pretrained(auto: Any, source: Source, **options: Any) -> Any:
    try:
        return auto.from_pretrained(source.path, revision=source.revision, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        if source.revision:
            raise download_error(source.path, error) from error
        raise UserError(
            f"{source.path} can't be loaded ({str(error).strip().splitlines()[0]}). "
            "Save both the model and its processor there with save_pretrained."
        ) from error


def _follow(root: Any, path: str) -> Any:
    def step(holder: Any, name: str) -> Any:
        if name.startswith("_") or not (name in holder if isinstance(holder, dict) else hasattr(holder, name)):
            raise UserError(f"The collator names {path}, which {type(root).__name__} lacks. Choose its own collator=.")
        return holder[name] if isinstance(holder, dict) else getattr(holder, name)

    return reduce(step, path.split("."), root)


def _assign(root: Any, path: str, value: int) -> None:
    _follow(root, path)
    parent, _, name = path.rpartition(".")
    holder = _follow(root, parent) if parent else root
    if isinstance(holder, dict):
        holder[name] = value
    else:
        setattr(holder, name, value)
