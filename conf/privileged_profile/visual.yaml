# The visual facts, and the evidence region beside the full image.
defaults:
  - parts/settings
  - parts/crop
  - parts/visual_facts
  - _self_
