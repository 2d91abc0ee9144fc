"""Turns a LoRA adapter into an entry of the store, for one entry of its base model."""
