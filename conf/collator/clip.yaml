max_length: 77
template: raw
