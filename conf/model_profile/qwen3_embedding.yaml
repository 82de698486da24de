model_types: [qwen3]
kind: encoder
language_model: "" # the whole model
language_layers: layers
readout:
  pooling: last
  query_instruction: "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"
