# A mesh file as release 0.1 reads it. It is never edited.
host: 127.0.0.1
port: 8001
grpc-port: 50052
store_max_bytes: 1000000000
allowed_origins: [https://example.com]
models:
  - owner/repo:Q4_K_M
  - model: owner/dense
    served-model-name: small
    vllm_quantization: rtn
    quant_kwargs: {num_bits: 6, ignore: [lm_head], rules: {down_proj: {num_bits: 8}}}
    kv_cache_dtype: int8
    device: cpu
    replicas: 2
    tensor_parallel_size: 2
  - model: owner/other
    engine: vllm
    engine_kwargs: enforce_eager=true
