model_types: [bert]
kind: encoder
language_model: [embeddings, encoder]
language_layers: encoder.layer
