"""From a JSON schema to rules, and the validator that has the last word."""
