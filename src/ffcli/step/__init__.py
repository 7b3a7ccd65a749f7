"""One training step, spelt out: a model, a workload and a strategy, lowered to kernels and collectives."""
