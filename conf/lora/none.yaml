# @package _global_
lora:
  r: null # no adapter: full weights are tuned
  parts: [language_model] # as in the default
  last_layers: null # tune only the last n layers of each tower; null is all
optimizer:
  lr: 1.0e-5 # LoRA's rate would wreck full weights
