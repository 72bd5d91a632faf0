"""One certified linear solve: the choice of a method, refinement, the bound and derivatives."""
