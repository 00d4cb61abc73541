"""Finds where a rough transcription and the true text agree, in time proportional to their length.

A seed is a heard word and a word of the text from which both run on alike for a few letters. The anchors are the best
chain of seeds that moves forward in both. A chain gains for each seed, and pays for what differs between two seeds,
but never more than a jump: so it crosses any amount of speech or text that the other lacks, and ignores a chance seed.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ..kernels.host import jit

_SEED = 6  # letters
_MOST_SEEDS = 16  # for one heard word. Of more, the n-th time that it is heard takes those near the n-th
_LOOK_BACK = 12  # heard words
_JUMP = 12.0  # in the letters that a chain gains for its seeds


@jit
def _best_chain(words: np.ndarray, heard: np.ndarray, text: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Seeds in order of their heard `words`, with their places in letters. Returns each one's best predecessor, and
    last the chain's end. A Fenwick tree over places in the text holds the best seed to jump from.
    """
    count = len(words)
    score, before = np.zeros(count + 2), np.full(count + 1, -1)  # score[-1] is the start's
    tree, settled = np.full(ends[1] + 2, -1), 0
    for seed in range(count + 1):
        word, h, t = (words[seed], heard[seed], text[seed]) if seed < count else (ends[2], ends[0], ends[1])
        while settled < seed and words[settled] < word:
            node = text[settled] + 1
            while node < len(tree):
                if score[settled] > score[tree[node]]:
                    tree[node] = settled
                node += node & -node
            settled += 1
        best, node = _SEED - min(_JUMP, 0.4 * abs(h - t) + 0.1 * min(h, t)), t
        while node:
            if score[tree[node]] + _SEED - _JUMP > best:
                best, before[seed] = score[tree[node]] + _SEED - _JUMP, tree[node]
            node -= node & -node
        other = settled - 1
        while other >= 0 and words[other] >= word - _LOOK_BACK:
            shorter, longer = min(h - heard[other], t - text[other]), max(h - heard[other], t - text[other])
            gain = min(shorter, _SEED) - 0.4 * (longer - shorter) - 0.1 * max(shorter - _SEED, 0)
            if shorter > 0 and score[other] + gain > best:
                best, before[seed] = score[other] + gain, other
            other -= 1
        score[seed] = best
    return before


def anchors(heard: Sequence[str], text: Sequence[str]) -> list[tuple[int, int]]:
    """Pairs of words that begin at one instant, rising in both. The words must not be empty.

    >>> anchors(["the", "quick", "round", "fox", "jumps", "over"], ["the", "quick", "brown", "fox", "jumps", "over"])
    [(0, 0), (3, 3), (4, 4)]
    """
    heard_at, text_at = (list(itertools.accumulate(map(len, each), initial=0)) for each in (heard, text))
    heard_letters, text_letters, places = "".join(heard), "".join(text), defaultdict(list)
    for word, at in enumerate(text_at[:-1]):
        places[text_letters[at : at + _SEED]].append(word)
    seeds = [heard_letters[at : at + _SEED] for at in heard_at[:-1]]
    counts, partners, times, so_far = [], [], Counter(seeds), Counter[str]()
    for seed in seeds:
        found = places.get(seed, []) if len(seed) == _SEED else []
        if len(found) > _MOST_SEEDS:
            first = so_far[seed] * len(found) // times[seed] - _MOST_SEEDS // 2
            first, so_far[seed] = min(max(first, 0), len(found) - _MOST_SEEDS), so_far[seed] + 1
            found = found[first : first + _MOST_SEEDS]
        counts.append(len(found))
        partners += found
    words, others = np.repeat(np.arange(len(heard)), counts), np.array(partners, np.int64)
    ends = np.array([heard_at[-1], text_at[-1], len(heard)])
    before = _best_chain(words, np.array(heard_at)[words], np.array(text_at)[others], ends)
    chain, link = [], before[-1]
    while link >= 0:
        chain.append(link)
        link = before[link]
    return list(zip(words[chain[::-1]].tolist(), others[chain[::-1]].tolist(), strict=True))
