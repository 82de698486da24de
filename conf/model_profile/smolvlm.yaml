model_types: [idefics3, smolvlm]
language_model: model.text_model
language_layers: model.text_model.layers
vision_tower: model.vision_model
vision_layers: model.vision_model.encoder.layers
vision_mlp: [mlp.fc1, mlp.fc2]
projector: [model.connector]
