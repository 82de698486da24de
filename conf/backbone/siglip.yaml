# @package _global_
defaults:
  - /collator: siglip
  - /model_profile: siglip

backbone:
  path: google/siglip-base-patch16-224 # a Hub name or a folder
