"""Fused kernels and size thresholds for GPUs. TPUs use the same thresholds."""
