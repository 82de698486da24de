# @package _global_
defaults:
  - /collator: qwen3_vl
  - /model_profile: qwen3_vl

backbone:
  path: Qwen/Qwen3-VL-2B-Instruct # a Hub name or a folder
