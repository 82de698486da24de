max_length: 8192 # an image is up to about 2,900 tokens
tile_side: vision_config.image_size
sizing: # the model works the grid out again, so both must have the same list
  image_processor.image_grid_pinpoints: grids
  config.image_grid_pinpoints: grids
