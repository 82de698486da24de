max_length: 4096 # tokens an item, images and template included
image_size: null # a budget of N×N pixels, with the aspect ratio kept; null is the processor's own
token_side: [vision_config.patch_size, vision_config.spatial_merge_size] # model config keys whose product is an image token's side
processor: {} # attributes of the processor that are always set
sizing: # attributes that image_size sets, each to the budget's side, area or tokens
  image_processor.size.longest_edge: area
