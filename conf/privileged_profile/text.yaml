# The reference reasoning and answer.
defaults:
  - parts/settings
  - parts/reference
  - _self_
