"""`quantmesh bench`: rates that anyone can measure, on any server of the OpenAI API."""
