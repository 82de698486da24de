max_length: 8192 # an image is up to 13 tiles of 256 tokens
tile_side: vision_config.image_size
sizing:
  image_processor.max_patches: tiles
