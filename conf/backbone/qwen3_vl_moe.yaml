# @package _global_
defaults:
  - /collator: qwen3_vl_moe
  - /model_profile: qwen3_vl_moe

backbone:
  path: Qwen/Qwen3-VL-30B-A3B-Instruct # a Hub name or a folder
