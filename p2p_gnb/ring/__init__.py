"""A secure sum of integer vectors among peers. It knows nothing of classes or features.

`machine` is the protocol, without I/O; `driver` runs it over ZeroMQ. See docs/protocol.md.
"""
