"""Wrap a trainer's functions as it imports them, record what they do, and report it."""
