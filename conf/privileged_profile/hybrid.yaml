# All of visual and text.
defaults:
  - parts/settings
  - parts/crop
  - parts/visual_facts
  - parts/reference
  - _self_
