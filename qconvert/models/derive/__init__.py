"""Makes a blueprint from a config. Alone in `models`, it imports torch and transformers."""
