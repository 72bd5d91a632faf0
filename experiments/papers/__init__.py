"""The figures and tables of Ziv (2004) and Anderson & Crawford-Hines (1994)."""
