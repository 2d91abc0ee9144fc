"""Speculative decoding: it guesses tokens ahead, so that one read of the weights can confirm several.

A `Drafter` says which tokens may follow a text, and how likely each is to be accepted. `tree.py` grows each request's
likeliest guesses into a tree. `planning.py` takes the likeliest of all requests, for as long as the expected tokens per
second rise, and `speculator.py` adds those to a step that only decodes. The engine samples every row as usual, so no
draft can change the text.
"""
