# @package _global_
defaults:
  - /collator: auto
  - /model_profile: auto

backbone:
  path: null # a Hub name or a folder of any family
