model_types: [qwen2_vl]
language_model: model.language_model
language_layers: model.language_model.layers
vision_tower: model.visual
vision_layers: model.visual.blocks
vision_mlp: [mlp.fc1, mlp.fc2]
projector: [model.visual.merger] # inside the tower, but a part of its own
