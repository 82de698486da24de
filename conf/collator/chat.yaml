max_length: 4096
