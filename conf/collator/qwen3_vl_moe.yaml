family: qwen2_vl
