# @package _global_
defaults:
  - /collator: minilm
  - /model_profile: minilm

backbone:
  path: sentence-transformers/all-MiniLM-L6-v2 # a Hub name or a folder
