"""The HTTP API. Routes validate and delegate; they neither score nor train."""
