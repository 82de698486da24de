# @package _global_
defaults:
  - /collator: smolvlm
  - /model_profile: smolvlm

backbone:
  path: HuggingFaceTB/SmolVLM-256M-Instruct # a Hub name or a folder
