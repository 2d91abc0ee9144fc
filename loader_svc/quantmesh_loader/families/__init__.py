"""The families of models, one module each, and what they have in common."""
