# yaml-language-server: $schema=../docs/recipe.schema.json
# The tower stays in 16 bits. Serve it with vLLM 0.12 or later.
format: 1
model: Qwen/Qwen3-VL-32B-Instruct
scheme: nvfp4
target: sm120
verify: {max_kl: 0.2}
