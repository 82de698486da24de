# @package _global_
defaults:
  - /collator: clip
  - /model_profile: clip

backbone:
  path: openai/clip-vit-base-patch32 # a Hub name or a folder
