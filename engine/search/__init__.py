"""The search and the gates, for sites of any kind. No module here knows a backend."""
