family: qwen2_vl
model_types: [qwen3_vl]
vision_mlp: [mlp.linear_fc1, mlp.linear_fc2]
projector: [model.visual.merger, model.visual.deepstack_merger_list]
