# Another spelling of merge_strategy=none. The merge.* keys are in merging.yaml.
