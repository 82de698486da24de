"""Merging checkpoints from their files, without a model."""
