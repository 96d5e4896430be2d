"""Where this process's attention calls went."""

from collections import Counter

OURS = "flashtune"
counts: Counter[str] = Counter()  # by the switch's reason for passing a call on, or OURS
