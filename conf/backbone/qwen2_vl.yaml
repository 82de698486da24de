# @package _global_
defaults:
  - /collator: qwen2_vl
  - /model_profile: qwen2_vl

backbone:
  path: Qwen/Qwen2-VL-2B-Instruct # a Hub name or a folder
  gradient_checkpointing: false # recompute activations, to save memory
  feature_cache_gb: 16 # disk for a frozen vision tower's features; 0 encodes images at each use
  feature_cache_dir: null # keep them here for later runs; null keeps them for this run only
