# Another spelling of merge_strategy=model_stock. The merge.* keys are in merging.yaml.
