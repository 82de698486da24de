max_length: 512
template: raw
