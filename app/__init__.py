"""The application layer: settings, the command line, training jobs and the HTTP service."""

import gc

# At its default threshold, the garbage collector takes a fifth of the libraries' import time.
gc.set_threshold(200_000)
