accelerator: auto # cpu, or gpu
devices: 1 # ranks on each node: a number, a list of GPUs, or auto for every GPU
num_nodes: 1 # more than one needs torchrun or SLURM
strategy: ddp # each rank holds the whole model; fsdp splits the frozen language model over the ranks
max_epochs: ${unless_set:${.max_steps},3} # 3, unless max_steps is set
max_steps: null # optimiser steps; with both set, the earlier ends the run
val_check_interval: null # optimiser steps, or a share of an epoch; null spreads validations over the run
precision: auto # of frozen weights and compute: 32-true, bf16-mixed or 16-mixed; auto goes by the hardware
checkpoint_minutes: 30 # besides each validation, save checkpoints/last this often; null never does
