# Another spelling of merge_strategy=dare. The merge.* keys are in merging.yaml.
