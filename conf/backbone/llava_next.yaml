# @package _global_
defaults:
  - /collator: llava_next
  - /model_profile: llava_next

backbone:
  path: llava-hf/llava-v1.6-mistral-7b-hf # a Hub name or a folder
