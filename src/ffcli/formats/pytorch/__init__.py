"""Reading PyTorch models: `.pt2` archives without torch, and modules and transformers configurations with it."""
