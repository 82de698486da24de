max_length: 2048 # tokens an item, template included
