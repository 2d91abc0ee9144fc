# A plan as release 0.2 saves it, for the tests' tiny Llama. It is never edited.
calibration: self
rules:
  model.embed_tokens: {num_bits: 6, group_size: 32, scale_bits: 8}
  model.layers.0.self_attn.q_proj: {num_bits: 6, group_size: 32, scale_bits: 8}
  model.layers.0.self_attn.k_proj: {num_bits: 7, group_size: 32, scale_bits: 8}
  model.layers.0.self_attn.v_proj: {num_bits: 6, group_size: 16, scale_bits: 8}
  model.layers.0.self_attn.o_proj: {num_bits: 5, group_size: 16, scale_bits: 8}
  model.layers.0.mlp.gate_proj: {num_bits: 4, group_size: 64, nonuniform: true, scale_bits: 8}
  model.layers.0.mlp.up_proj: {num_bits: 4, group_size: 64, nonuniform: true, scale_bits: 8}
  model.layers.0.mlp.down_proj: {num_bits: 4, group_size: 32, nonuniform: true, scale_bits: 8}
  model.layers.1.self_attn.q_proj: {num_bits: 4, group_size: 32, nonuniform: true, scale_bits: 8}
  model.layers.1.self_attn.k_proj: {num_bits: 5, group_size: 32, scale_bits: 8}
  model.layers.1.self_attn.v_proj: {num_bits: 4, group_size: 16, nonuniform: true, scale_bits: 8}
  model.layers.1.self_attn.o_proj: {num_bits: 4, group_size: 64, nonuniform: true, scale_bits: 8}
  model.layers.1.mlp.gate_proj: {num_bits: 3, group_size: 32, nonuniform: true, scale_bits: 8}
  model.layers.1.mlp.up_proj: {num_bits: 3, group_size: 64, nonuniform: true, scale_bits: 8}
  model.layers.1.mlp.down_proj: {num_bits: 3, group_size: 32, nonuniform: true, scale_bits: 8}
  lm_head: {num_bits: 4, group_size: 32, nonuniform: true, scale_bits: 8}
