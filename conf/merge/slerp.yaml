# Another spelling of merge_strategy=slerp. The merge.* keys are in merging.yaml.
