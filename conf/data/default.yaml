path: null # a file, or a folder with train.*, val*.* and test.*; null runs the demo
val: null # a file of validation rows; if there is none, they are cut from train
test: null # the same for test rows
image_root: null # where image paths start; null is beside each data file
max_rows: null # read only the first rows of each file
batch_size: 32 # rows an optimiser step, over all ranks
chunk_size: null # rows a forward pass on one rank; saves memory and leaves the gradient as it is
workers: null # loader processes; null is 0 on a CPU and up to 4 with a GPU
