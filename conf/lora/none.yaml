# @package _global_
lora:
  r: null # no adapter: full weights are tuned
  parts: [language_model] # any of language_model, vision_tower, projector
optimizer:
  lr: 1.0e-5 # LoRA's rate would wreck full weights
