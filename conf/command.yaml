# What every command asks of Hydra: no log files, no copy of the command line, and no change of folder.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
