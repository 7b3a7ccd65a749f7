"""Reading a Hugging Face `config.json`. `reader` is the entry point, and chooses between `built_in` and `tracing`."""
