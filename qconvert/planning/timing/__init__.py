"""How long `quantize` takes: the work of each stage, and the rates that earlier runs measured."""
