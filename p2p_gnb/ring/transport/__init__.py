"""Authenticated, encrypted links between peers, over ZeroMQ."""
