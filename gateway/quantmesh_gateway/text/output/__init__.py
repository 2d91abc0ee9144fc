"""From generated tokens to text."""
