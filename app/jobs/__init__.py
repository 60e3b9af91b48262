"""Training jobs: requests, scheduling, execution and periodic maintenance."""
