"""OpenAI's dialect of REST."""
