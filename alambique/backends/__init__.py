"""Whatever answers prompts: a model on this machine, llama-server, or an API."""
