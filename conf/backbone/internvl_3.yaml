# @package _global_
defaults:
  - /collator: internvl_3
  - /model_profile: internvl_3

backbone:
  path: OpenGVLab/InternVL3-1B-hf # a Hub name or a folder
