"""Checks a machine: describes it, applies rules to the description, and self-tests the devices."""
