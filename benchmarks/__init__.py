"""Speed measurements beside llama.cpp."""
