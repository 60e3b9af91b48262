"""Model interfaces and shared layers."""
