family: encoder
max_length: 8192
