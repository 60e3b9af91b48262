"""The promotion check, which decides whether a trained model is activated."""
