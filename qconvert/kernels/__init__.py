"""The bundled GEMMs. Each backend offers `linear`, as `interface.py` defines it."""
