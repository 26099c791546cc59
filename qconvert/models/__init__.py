"""What each tensor of a model is for, derived from the model as transformers builds it."""
