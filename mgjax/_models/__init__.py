"""Markov reward and decision processes, their input checks and their converters."""
