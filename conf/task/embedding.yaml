# Contrastive training: each query is drawn to its positive, and away from every other document in the batch.
name: embedding
temperature: 0.02 # divides the cosines in InfoNCE
symmetric: false # also pick the query, given the positive
pooling: last # last, mean or cls (the first token)
query_instruction: Describe it in one word. # follows each query in the chat turn
document_instruction: Describe it in one word. # follows each document
metric: mrr # the validation score that ranks checkpoints
