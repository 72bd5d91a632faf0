"""Models that are given as functions: their spaces, their rules, and the matrices made from them."""
