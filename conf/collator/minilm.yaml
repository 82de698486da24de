family: encoder
max_length: 256
