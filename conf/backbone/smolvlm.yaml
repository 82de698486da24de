# @package _global_
defaults:
  - /collator: smolvlm
  - /model_profile: smolvlm

backbone:
  path: HuggingFaceTB/SmolVLM-256M-Instruct # a Hub name or a folder
  gradient_checkpointing: false # recompute activations, to save memory
  feature_cache_gb: 16 # disk for a frozen vision tower's features; 0 encodes images at each use
  feature_cache_dir: null # keep them here for later runs; null keeps them for this run only
