"""Finds where a rough transcription and the true text agree, in time proportional to their length.

A seed is a heard word and a word of the text from which both run on alike for a few letters. The anchors are the best
chain of seeds that moves forward in both. A chain gains for each seed, and pays for what differs between two seeds,
but never more than a jump: so it crosses any amount of speech or text that the other lacks, and ignores a chance seed.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ...kernels._common.numba_utils import jit

_SEED = 6  # letters
_MOST_SEEDS = 48  # for one heard word. Of more, the n-th time that it is heard takes those near the n-th
_LOOK_BACK = 12  # words
_JUMP = 12.0  # in the letters that a chain gains for its seeds


@jit
def _best_chain(words: np.ndarray, others: np.ndarray, heard_at: np.ndarray, text_at: np.ndarray) -> np.ndarray:
    """Each seed's best predecessor, or −1. A seed is one of `words` that were heard, in order, and of `others` in the
    text; the last is the end of both. A Fenwick tree over the text holds the best seed to jump from.
    """
    score, before = np.zeros(len(words) + 1), np.full(len(words), -1)  # score[-1] is the start's
    tree, recent, settled = np.full(len(text_at) + 1, -1), np.full(len(text_at), -1), 0
    for seed in range(len(words)):
        while words[settled] < words[seed]:
            held = recent[others[settled]]
            if held < 0 or score[settled] >= score[held] or words[held] < words[settled] - _LOOK_BACK:
                recent[others[settled]] = settled
            node = others[settled] + 1
            while node < len(tree):
                if score[settled] > score[tree[node]]:
                    tree[node] = settled
                node += node & -node
            settled += 1
        h, t = heard_at[words[seed]], text_at[others[seed]]
        best, node = _SEED - min(_JUMP, 0.4 * abs(h - t) + 0.1 * min(h, t)), others[seed]
        while node:
            if score[tree[node]] + _SEED - _JUMP > best:
                best, before[seed] = score[tree[node]] + _SEED - _JUMP, tree[node]
            node -= node & -node
        for near in recent[max(others[seed] - _LOOK_BACK, 0) : others[seed]]:
            if near >= 0:
                said, written = h - heard_at[words[near]], t - text_at[others[near]]
                gain = min(said, written, _SEED) - 0.4 * abs(said - written) - 0.1 * max(min(said, written) - _SEED, 0)
                if score[near] + gain > best:
                    best, before[seed] = score[near] + gain, near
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
    words, others = np.repeat(np.arange(len(heard) + 1), [*counts, 1]), np.array([*partners, len(text)])
    before = _best_chain(words, others, np.array(heard_at), np.array(text_at))
    chain, link = [], before[-1]
    while link >= 0:
        chain.append(link)
        link = before[link]
    return list(zip(words[chain[::-1]].tolist(), others[chain[::-1]].tolist(), strict=True))
