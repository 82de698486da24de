"""`trainer.strategy=fsdp`: each rank loads its part of the frozen language model, and gathers one layer at a time."""
