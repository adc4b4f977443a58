"""A secure sum of integer vectors among peers. It knows nothing of classes or features.

`driver` runs the `protocol` over the `transport`. See docs/protocol.md.
"""
