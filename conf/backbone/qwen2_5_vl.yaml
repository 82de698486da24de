# @package _global_
defaults:
  - /collator: qwen2_5_vl
  - /model_profile: qwen2_5_vl

backbone:
  path: Qwen/Qwen2.5-VL-3B-Instruct # a Hub name or a folder
