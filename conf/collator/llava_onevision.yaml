family: llava_next
max_length: 16384 # an image is up to about 8,500 tokens
tiles_only_alone: true
