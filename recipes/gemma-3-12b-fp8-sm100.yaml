# yaml-language-server: $schema=../docs/recipe.schema.json
# The model is gated: accept its terms on the Hub, and set HF_TOKEN.
format: 1
model: google/gemma-3-12b-it
scheme: fp8-dynamic
target: sm100
verify: {max_kl: 0.1}
