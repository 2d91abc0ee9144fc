"""All of the control plane that touches Ray: starting it, placement, actors and spares.

Ray places processes and restarts them. It carries no steps and no tokens. These modules keep to Ray's documented
interface, except for `internals.py`.
"""
