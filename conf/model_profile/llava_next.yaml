model_types: [llava_next]
language_model: model.language_model
language_layers: model.language_model.layers
vision_tower: model.vision_tower
vision_layers: model.vision_tower.encoder.layers
vision_mlp: [mlp.fc1, mlp.fc2]
vision_output_layer: vision_feature_layer # LLaVA-NeXT never uses its last vision layer
projector: [model.multi_modal_projector]
