"""Many requests on one packed model: continuous batching, and OpenAI's API over it."""
