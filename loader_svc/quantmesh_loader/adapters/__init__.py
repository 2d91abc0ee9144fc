"""Turns a LoRA adapter into an entry of the store.

An adapter's entry is made for one entry of its base model. It has the base's row orders, and is split among the ranks
by the same tensor specs.
"""
