# @package _global_
defaults:
  - /collator: smollm2
  - /model_profile: smollm2

backbone:
  path: HuggingFaceTB/SmolLM2-135M-Instruct # a Hub name or a folder
