"""The Learners, their fields read once, and what they report."""
