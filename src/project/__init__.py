"""Tune a vision-language model, merge its best checkpoints, and compare the runs."""
