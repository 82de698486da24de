family: clip
max_length: 64
fixed_length: true # it pools the last position, padding or not
