# @package _global_
# Another name for qwen2_vl.
defaults:
  - qwen2_vl
