"""What the sites agreed: `peers.yaml`, its digests, and the identity keys it lists."""
