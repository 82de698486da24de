# Another spelling of merge_strategy=ties. The merge.* keys are in merging.yaml.
