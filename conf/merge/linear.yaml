# Another spelling of merge_strategy=linear. The merge.* keys are in merging.yaml.
