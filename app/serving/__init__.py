"""The path from a validated request to a response body."""
