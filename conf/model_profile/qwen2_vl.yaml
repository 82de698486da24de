model_types: [qwen2_vl] # the checkpoints that this profile is for
language_model: model.language_model # each part's path in the module tree
vision_tower: model.visual
projector: [model.visual.merger] # inside the tower, but a part of its own
