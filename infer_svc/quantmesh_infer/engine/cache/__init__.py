"""The KV cache and recurrent states: their layout and sizes, and which sequence holds which page or slot."""
