"""Network access: requests with retries, the Hugging Face Hub, and the cache of OpenAI's releases."""
