# @package _global_
defaults:
  - /collator: deepseek_v3
  - /model_profile: deepseek_v3

backbone:
  path: deepseek-ai/DeepSeek-V3 # a Hub name or a folder
