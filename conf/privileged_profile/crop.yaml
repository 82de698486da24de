# The evidence region in place of the image, and no text.
defaults:
  - parts/settings
  - parts/crop
  - _self_

providers:
  crop:
    keep_image: false
    text: ""
