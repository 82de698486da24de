lr: 3.0e-4 # the peak; it then falls linearly
part_lr: # another peak for a part; the finest part that has one decides
  language_model: null
  attention: null
  experts: null
  shared_experts: null
  router: null
  vision_tower: null
  vision_mlp: null
  projector: null
warmup_ratio: 0.1 # the share of steps over which it rises
betas: [0.9, 0.999] # decay of the two moments
eps: 1.0e-8 # added to the denominator
weight_decay: 0.0 # decoupled
max_grad_norm: 1.0 # clip to this; null doesn't clip
