family: clip
model_types: [siglip]
language_model: [text_model]
projector: []
