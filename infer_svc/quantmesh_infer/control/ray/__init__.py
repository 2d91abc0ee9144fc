"""All of the control plane that touches Ray: starting it, placement, actors and spares."""
