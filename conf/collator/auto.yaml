# The collator of the profile that is found, or else the plain one for its kind of model.
