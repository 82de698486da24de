# Another spelling of merge_strategy=karcher. The merge.* keys are in merging.yaml.
