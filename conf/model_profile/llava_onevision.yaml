family: llava_next
model_types: [llava_onevision]
