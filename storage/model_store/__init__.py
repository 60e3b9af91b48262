"""The model store: immutable directories on disk or in S3."""

MANIFEST = "manifest.json"
