family: llava_next
model_types: [internvl]
vision_layers: model.vision_tower.encoder.layer
