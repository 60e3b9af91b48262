"""From the event log to a model version: loading, fitting, evaluation and the promotion check."""

import os

# Each step allocates new gradients, and with small pages the page faults cost more than the step.
# PyTorch reads this variable when it creates its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
