"""Searches of a model's graph: components, closed classes, reachability and end components."""
