max_length: 2048
token_side: [vision_config.patch_size, scale_factor]
processor:
  image_processor.do_image_splitting: false
sizing:
  image_processor.size.longest_edge: side
  image_processor.max_image_size.longest_edge: side
  image_seq_len: tokens
