model_types: [open_clip]
kind: open_clip
language_model: [transformer, token_embedding, positional_embedding, ln_final, text_projection]
language_layers: transformer.resblocks
vision_tower: visual
vision_layers: visual.transformer.resblocks
vision_mlp: [mlp.c_fc, mlp.c_proj]
