"""What makes up for how XLA compiles and runs on a CPU."""
