model_types: [clip]
kind: dual_encoder
language_model: [text_model, text_projection]
language_layers: text_model.encoder.layers
vision_tower: vision_model
vision_layers: vision_model.encoder.layers
vision_mlp: [mlp.fc1, mlp.fc2]
projector: [visual_projection]
