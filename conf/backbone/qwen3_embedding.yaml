# @package _global_
defaults:
  - /collator: qwen3_embedding
  - /model_profile: qwen3_embedding

backbone:
  path: Qwen/Qwen3-Embedding-0.6B # a Hub name or a folder
