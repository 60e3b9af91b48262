"""The dashboard: server-rendered pages, with one module per section."""
