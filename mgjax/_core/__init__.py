"""Operators, pytree registration, conversion and errors: what every other part stands on."""
