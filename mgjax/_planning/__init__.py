"""Known models: evaluation with a proved bound, its derivatives, and optimal control."""
