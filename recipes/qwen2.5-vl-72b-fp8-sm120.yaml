# yaml-language-server: $schema=../docs/recipe.schema.json
# For two cards of 96 GB. The tower stays in 16 bits. vLLM has this kernel since 0.9.2.
format: 1
model: Qwen/Qwen2.5-VL-72B-Instruct
scheme: fp8-dynamic
target: sm120
gpu_memory: 96GB
tp: 2
verify: {max_kl: 0.1}
