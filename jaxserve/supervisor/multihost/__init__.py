"""The control channel between the supervisors of several hosts."""
