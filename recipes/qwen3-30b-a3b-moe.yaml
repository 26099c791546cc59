# yaml-language-server: $schema=../docs/recipe.schema.json
# A mixture of 128 experts. More samples than usual, so that most experts are routed enough tokens.
format: 1
model: Qwen/Qwen3-30B-A3B
samples: 84
jobs:
  - {scheme: fp8-dynamic, target: sm90, verify: {max_kl: 0.1}}
  - {scheme: nvfp4, target: sm120, verify: {max_kl: 0.2}}
