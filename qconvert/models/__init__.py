"""What each tensor of a model is for, told from names and the config."""
