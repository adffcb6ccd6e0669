"""The accumulator as Pax needs it. This is the only part of the core that imports Praxis."""
