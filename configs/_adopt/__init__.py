"""Converting an experiment to paxclip: the fiddler, the mixin, and what both do to a task."""
