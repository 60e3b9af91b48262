"""Use cases that the CLI, the HTTP API and the dashboard share."""
