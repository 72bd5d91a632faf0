"""The value of a chain. Each criterion has a file."""
