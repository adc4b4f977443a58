"""The protocol, with no I/O: `machine` takes messages and the time, and returns actions."""
