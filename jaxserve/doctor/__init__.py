"""Checks a machine: describes it, judges the description, and tries the devices."""
