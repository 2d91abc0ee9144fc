# quantmesh serve --config deploy/mesh.yaml
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served_model_name: chat
    quantization: int8
    replicas: 2
    threads: 1
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name: small
    quantization: rtn
    quant_kwargs: {num_bits: 6, group_size: 64, ignore: [lm_head]}
    tensor_parallel_size: 2
