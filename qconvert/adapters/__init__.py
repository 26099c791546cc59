"""PEFT's LoRA adapters: merged into a model, or rewritten for a checkpoint. No torch."""
