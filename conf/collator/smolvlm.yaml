max_length: 2048 # tokens an item, images and template included
image_size: null # a budget of N×N pixels; null is the processor's own, 512
token_side: [vision_config.patch_size, scale_factor] # model config keys whose product is an image token's side
processor: # attributes of the processor that are always set
  image_processor.do_image_splitting: false
sizing: # attributes that image_size sets, each to the budget's side, area or tokens
  image_processor.size.longest_edge: side
  image_processor.max_image_size.longest_edge: side
  image_seq_len: tokens
