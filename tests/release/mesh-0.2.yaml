# A mesh file as release 0.2 reads it. It is never edited.
admin_key: secret
admin-key-on-loopback: true
models:
  - model: owner/repo:latest
    served_model_name: chat
    min_replicas: 0
    max_replicas: 4
    idle_timeout: 60
    lora_modules: {sql: adapters/sql}
    reasoning_parser: auto
    tool_call_parser: hermes
    parse_special_tokens: true
    speculative_config: {method: draft_model, model: owner/small, quantization: int8, num_speculative_tokens: 4}
  - model: owner/dense
    quantization: auto
    quant_kwargs: {bits_per_weight: 4.5, calibration: self}
    lora_modules: [legal=adapters/legal.gguf]
    speculative_config: method=none
