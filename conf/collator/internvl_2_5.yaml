family: internvl_3
