model_types: [idefics3] # the checkpoints that this profile is for
language_model: model.text_model # each part's path in the module tree
vision_tower: model.vision_model
projector: [model.connector]
