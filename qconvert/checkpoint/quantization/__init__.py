"""How each tool declares and stores quantized weights."""
