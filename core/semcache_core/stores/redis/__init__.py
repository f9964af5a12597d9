"""The Redis store: one server, one behind Sentinel, or a cluster."""
