family: internvl_3 # transformers loads the -hf conversions of both with the same classes
