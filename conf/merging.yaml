merge:
  top_k: 3 # how many checkpoints are kept and merged
  weights: null # one for each checkpoint, best first; null is equal
  rank: null # cut the merged adapter to this rank; null is exact
  space: update # or factors, which merges LoRA's A and B apart, as many other tools do
  greedy: false # true lets a checkpoint join only if validation doesn't get worse
