"""What a model is run on where its file does not say: sizes, inputs, weights and dropout masks."""
