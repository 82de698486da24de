max_length: 4096
image_template: <|vision_start|>{image}<|vision_end|>
token_side: [vision_config.patch_size, vision_config.spatial_merge_size]
sizing:
  image_processor.size.longest_edge: area
