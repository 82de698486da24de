# @package _global_
defaults:
  - /collator: qwen2_vl
  - /model_profile: qwen2_vl

backbone:
  path: Qwen/Qwen2-VL-2B-Instruct # a Hub name or a folder
