# A control: hybrid, with each row given another row's context.
defaults:
  - hybrid
  - _self_

shuffle: true
