"""Images in the step loop: `encoder.py` runs the vision tower, and `batches.py` puts its results into a batch."""
