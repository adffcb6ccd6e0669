"""The earlier way to `Mode.of`, until the configs use that."""

from paxclip.learners._modes.mode import Mode

chosen = Mode.of
