"""The limits on one worker's connections."""

import resource

MAX_CONNECTIONS = 4096
MAX_HEADER_BYTES = 96 * 2**10  # includes the URL, of up to 64 KiB
MAX_HEADER_COUNT = 200
MAX_PIPELINED_REQUESTS = 100
MAX_UNREAD_BYTES = 256 * 2**20  # of responses, over all connections
HEADER_TIMEOUT_SECONDS = 10
IDLE_TIMEOUT_SECONDS = 75  # longer than clients and load balancers keep a connection


def raise_file_limit() -> None:
    """Raise the soft limit on open files, often 1,024, to what `MAX_CONNECTIONS` needs."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if get_connection_limit() < MAX_CONNECTIONS:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_clamp_file_limit(hard_limit), hard_limit))


def get_connection_limit() -> int:
    """Half of the file descriptors are reserved for model files, the database and the cache."""
    return _clamp_file_limit(resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 2


def _clamp_file_limit(limit: int) -> int:
    needed = 2 * MAX_CONNECTIONS
    return needed if limit == resource.RLIM_INFINITY else min(limit, needed)
