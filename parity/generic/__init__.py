"""A model of any architecture against a reference model, with no roles and no oracle."""
