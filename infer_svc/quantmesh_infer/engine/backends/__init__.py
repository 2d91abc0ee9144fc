"""The CPU and GPU back ends, and the choice and checks of a device."""
