"""What a step costs: machines, the time of their kernels and collectives, and the time and memory of a step."""
