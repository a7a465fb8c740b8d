"""From a JSON schema to the grammar IR: document, normal form, rules."""
