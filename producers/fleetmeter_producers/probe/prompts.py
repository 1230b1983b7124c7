"""Prompts that no cache has seen."""

import random

# It asks for a long reply, since some servers cannot be made to go on.
STORY = "Write a very long story about a lighthouse keeper."

_WORDS = (
    *("river", "stone", "light", "window", "garden", "paper", "winter", "market", "bridge", "music", "water"),
    *("open", "carry", "follow", "build", "watch", "answer", "small", "green", "quiet", "early", "under", "after"),
)


def fresh_prompt(words: int) -> str:
    """Each word is about one token."""
    return f"{random.randrange(10**6)} {' '.join(random.choices(_WORDS, k=words))}. {STORY}"
