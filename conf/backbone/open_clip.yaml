# @package _global_
defaults:
  - /collator: open_clip
  - /model_profile: open_clip

backbone:
  path: laion/CLIP-ViT-B-32-laion2B-s34B-b79K # a Hub name or a folder
