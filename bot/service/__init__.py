"""The service takes webhooks, and runs their jobs from a durable queue on GPU workers."""
