# Contrastive training: each query is drawn to its positive, and away from every other document in the batch.
name: embedding
temperature: 0.02 # divides the cosines in InfoNCE
symmetric: false # also pick the query, given the positive
pooling: null # last, mean or cls (the first token); null, here and below, is the model's own
query_instruction: null # goes with each query; for a chat model, "Describe it in one word." after it
document_instruction: null # the same for each document
metric: mrr # the validation score that ranks checkpoints
