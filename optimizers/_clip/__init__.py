"""The clippers."""
