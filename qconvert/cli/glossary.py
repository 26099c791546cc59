"""The end of --help. A `\\b` keeps the lines of its paragraph as they are."""

SCHEMES_AND_METHODS = """
\b
Schemes:
  auto         fp8-dynamic where the target computes in fp8, and otherwise int8
  fp8-dynamic  8-bit floats for weights and inputs: half the size, little loss
  int8         8-bit integers for both: half the size, for GPUs without fp8
  fp8-block    fp8 with a scale for each 128 x 128 block, as DeepSeek's models
  nvfp4        4-bit floats for both: a third of the size, fast on Blackwell
  nvfp4a16     4-bit weights and 16-bit inputs: as small, with less loss
  w4a16-g128   Or w4a16: int4 weights, 16-bit inputs. Also -g64, -g32, -channel
  w8a16-g128   Or w8a16: int8 weights, 16-bit inputs. Both may end in -asym
  fp8-static   As fp8-dynamic, with one calibrated scale for a layer's inputs
  mxfp4        4-bit floats under powers of two: for gfx950, and gpt-oss's form
  mxfp4a16     The same weights and 16-bit inputs, unless the server rounds them
  mxfp8        8-bit floats under powers of two: native on Blackwell and gfx950
  mxfp8a16     The same weights and 16-bit inputs, unless the server rounds them
  none         16-bit weights: only padding for --quantization fp8, or KV scales

\b
Methods:
  auto         The best for the scheme that keeps LoRA adapters working
  nearest      Rounds each weight alone: the fastest
  refine       Rounds so that errors cancel: least loss; adapters need `adapt`
  gptq         llmcompressor's: corrects later columns for each one's rounding
  awq          llmcompressor's: scales up the weights that matter most
  smoothquant  llmcompressor's: moves the inputs' outliers into the weights
  autoround    llmcompressor's: learns each rounding by gradient descent
  FILE.yaml    Runs a recipe of llmcompressor's
"""

OVERVIEW = f"""
\b
Start with:
  qconvert plan MODEL --target h100      what it would make, in seconds
  qconvert quantize MODEL --target h100  make it, and check it
  qconvert compare A B --max-kl 0.05     which of them to ship
  qconvert explain LOG                   why a server failed, and the cure
{SCHEMES_AND_METHODS}"""
