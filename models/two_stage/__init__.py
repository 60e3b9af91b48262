"""The default model, named `blend`: retrieval, features from signals, and a ranker."""
