# @package _global_
defaults:
  - /collator: internvl_2_5
  - /model_profile: internvl_2_5

backbone:
  path: OpenGVLab/InternVL2_5-2B-MPO-hf # a Hub name or a folder
