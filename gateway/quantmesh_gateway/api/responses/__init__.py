"""OpenAI's Responses dialect. Nothing is stored between requests."""
