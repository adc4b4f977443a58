"""A whole federation on this machine: real nodes on real sockets, with throwaway keys."""
