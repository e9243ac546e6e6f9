"""Entry points for causal sequence models: `advance`, `generate` and `log_probs`."""
