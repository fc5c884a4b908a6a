"""Runs the scheduler's steps on the devices."""
