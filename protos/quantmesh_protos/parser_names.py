"""The names that the options `tool_call_parser` and `reasoning_parser` take, besides "auto" and "none".

The formats themselves are the gateway's, in `replies/known_formats.py`. A test holds that table to these names.
"""

_TOOL_CALL_PARSERS = """
    apertus apriel cohere_command3 cohere_command4 command_r deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4
    firefunction functionary gemma4 gigachat3 glm45 glm47 granite granite4 hermes hy_v3 inkling jamba k2_horizon
    kimi_k2 kimi_k3 lfm2 llama3_json llama4_json llama4_pythonic mimo minicpm5 minimax minimax_m2 minimax_m3 mistral
    muse_glimmer nemotron_json openai phi4_mini_json pythonic qwen3_coder qwen3_xml seed_oss solar_open step3p5
"""
_REASONING_PARSERS = """
    apriel cohere_command3 cohere_command4 deepseek_r1 deepseek_v3 deepseek_v4 gemma4 glm45 glm47 hy_v3 inkling
    k2_horizon kimi_k2 kimi_k3 lfm2 mimo minimax_m2 minimax_m3 mistral muse_glimmer nemotron_v3 olmo3 openai_gptoss
    qwen3 seed_oss solar_open step3 step3p5 think
"""

TOOL_CALL_PARSERS = frozenset(_TOOL_CALL_PARSERS.split())
REASONING_PARSERS = frozenset(_REASONING_PARSERS.split())
