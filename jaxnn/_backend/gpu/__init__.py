"""The rules and kernels of a GPU. A TPU shares the rules."""
