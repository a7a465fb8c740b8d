"""Regular expressions and rules: the one form that every constraint is written in for both libraries."""
