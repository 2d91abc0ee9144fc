"""Tests that only send requests. They share one mesh, which stops when the last of them has run.

The mesh starts with a tiny Llama as `m`. Each other model is deployed when a test first needs it. So a test names its
model in every request, and does not count on which others are there.
"""
