family: qwen2_vl
model_types: [qwen2_5_vl]
vision_mlp: [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
