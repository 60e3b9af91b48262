"""The task table, with its splits, evaluation cases, metrics and baselines."""
