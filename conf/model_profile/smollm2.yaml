model_types: [llama] # the checkpoints that this profile is for
language_model: model # its path in the module tree
