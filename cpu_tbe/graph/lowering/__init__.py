"""From values to the instructions that the runtime follows: where each value lies, and which kernel computes it."""
