"""The earlier place of `require_exact`, until `paxclip check` uses the new one."""

from paxclip.learners._modes.job import require_exact as require_exact
