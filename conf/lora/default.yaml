r: 8 # the rank
alpha: 16 # the update is scaled by alpha / r
dropout: 0.0 # on the adapter's input
parts: [language_model] # or vision_tower, projector, router; or finer: attention, experts, shared_experts, vision_mlp
full_parts: [] # projector or router, tuned in full beside the adapter
last_layers: null # tune only the last n layers of each tower; null is all
