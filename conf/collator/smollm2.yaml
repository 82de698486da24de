max_length: 2048
