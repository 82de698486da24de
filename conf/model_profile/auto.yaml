# The profile is found by the checkpoint's model_type, or derived from its module tree.
