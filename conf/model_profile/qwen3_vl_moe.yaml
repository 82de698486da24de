family: qwen3_vl
model_types: [qwen3_vl_moe]
moe:
  block: Qwen3VLMoeTextSparseMoeBlock
  expert_count: text_config.num_experts
  router: gate
  experts: experts
  router_output: softmax
