"""Tests that change a running mesh, and leave it as they found it. They share one, which stops after the last of them.

Its file has `m`, a tiny Llama with the adapter `a`, and `rare`, the same Llama that sleeps after an idle second.
"""
