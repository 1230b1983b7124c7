"""Prompts that no cache has seen."""

import random

# It asks for a long reply, since some servers cannot be made to go on.
STORY = "Write a very long story about a lighthouse keeper."

_WORDS = ["river", "stone", "light", "window", "garden", "paper", "winter", "market", "bridge", "music", "water", "table", "horse", "field", "letter", "night", "open", "carry", "follow", "build", "watch", "answer", "travel", "small", "green", "quiet", "early", "heavy", "warm", "under", "beside", "after"]


def fresh_prompt(words: int) -> str:
    """Each word is about one token."""
    return f"{random.randrange(10**6)} {' '.join(random.choices(_WORDS, k=words))}. {STORY}"
