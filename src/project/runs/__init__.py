"""The life of a run: config, launch, checkpoints, the post-fit merge, MLflow and the result."""
