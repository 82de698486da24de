model_types: [llama]
language_model: model
language_layers: model.layers
