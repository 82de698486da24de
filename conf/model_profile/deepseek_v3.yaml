family: smollm2
model_types: [deepseek_v3]
moe:
  block: DeepseekV3MoE
  expert_count: n_routed_experts
  router: gate
  experts: experts
  shared_experts: shared_experts
  router_output: sigmoid
mla:
  attention: DeepseekV3Attention
  projections: [q_proj, q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj]
mtp:
  prefix: model.layers
  first_layer: num_hidden_layers
