r: 8 # the rank
alpha: 16 # the update is scaled by alpha / r
dropout: 0.0 # on the adapter's input
parts: [language_model] # any of language_model, vision_tower, projector
