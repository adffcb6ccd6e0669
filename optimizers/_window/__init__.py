"""The one accumulator, and the loop that runs it inside a step."""
