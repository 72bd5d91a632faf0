"""Optimal control: one driver, and a file for each method and each criterion."""
