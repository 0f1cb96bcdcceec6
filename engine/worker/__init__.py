"""The process that runs user code and candidates, under the user's own interpreter."""
