"""Turns generated tokens into the text that a caller gets. `reply_text.py` joins the steps for one output."""
