"""Runs a user's command under the recorder, and stores and loads the calls that it made."""
