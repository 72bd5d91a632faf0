"""The papers' figures, examples and benchmarks. They use mgjax through its public names only."""
