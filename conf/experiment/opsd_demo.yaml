# @package _global_
# Questions on bar charts, sized for a laptop's CPU.
task:
  max_new_tokens: 12
data:
  path: ${embedded_set:charts}
  batch_size: 8
collator:
  image_size: 256
optimizer:
  lr: 1.0e-3
  warmup_ratio: 0.04
trainer:
  max_epochs: ${unless_set:${.max_steps},2}
