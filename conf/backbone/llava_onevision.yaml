# @package _global_
defaults:
  - /collator: llava_onevision
  - /model_profile: llava_onevision

backbone:
  path: llava-hf/llava-onevision-qwen2-0.5b-ov-hf # a Hub name or a folder
