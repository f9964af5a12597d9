"""The default models, which run locally without PyTorch."""
