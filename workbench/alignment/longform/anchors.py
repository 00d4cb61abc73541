"""Finds anchors where a rough transcription and the transcript agree, by seed-and-chain as in genome alignment.

A seed is a pair of words, one from each side, at which both sides continue with the same few letters. The anchors are
the best chain of seeds that advances in both. A chain gains for each seed and pays for the gap between two seeds, but
never more than _JUMP. So it can skip any amount of speech or text that the other side lacks, and ignores chance
matches. The time is nearly linear in the length.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ...kernels._common.numba_utils import jit

_SEED = 6  # letters per seed
_MAX_SEEDS = 48  # per word. Above this, a phrase's n-th occurrence pairs only with about the n-th on the other side
_LOOK_BACK = 12  # seeds up to this many words apart pay for their actual gap, and not for a jump
_JUMP = 12.0  # the largest gap penalty, in matched letters


@jit
def _best_chain(hyp_words: np.ndarray, text_words: np.ndarray, hyp_at: np.ndarray, text_at: np.ndarray) -> np.ndarray:
    """Return each seed's best predecessor in a chain, or −1 if it has none.

    Seed i pairs hyp_words[i] with text_words[i]. Seeds are sorted by the former, and the last one marks the end of both
    sides. A Fenwick tree over the text finds the best seed to jump from.
    """
    score, predecessor = np.zeros(len(hyp_words) + 1), np.full(len(hyp_words), -1)  # score[-1] is the start's
    tree, recent, inserted = np.full(len(text_at) + 1, -1), np.full(len(text_at), -1), 0
    for seed in range(len(hyp_words)):
        while hyp_words[inserted] < hyp_words[seed]:
            held = recent[text_words[inserted]]
            if held < 0 or score[inserted] >= score[held] or hyp_words[held] < hyp_words[inserted] - _LOOK_BACK:
                recent[text_words[inserted]] = inserted
            node = text_words[inserted] + 1
            while node < len(tree):
                if score[inserted] > score[tree[node]]:
                    tree[node] = inserted
                node += node & -node
            inserted += 1
        h, t = hyp_at[hyp_words[seed]], text_at[text_words[seed]]
        best, node = _SEED - min(_JUMP, 0.4 * abs(h - t) + 0.1 * min(h, t)), text_words[seed]
        while node:
            if score[tree[node]] + _SEED - _JUMP > best:
                best, predecessor[seed] = score[tree[node]] + _SEED - _JUMP, tree[node]
            node -= node & -node
        for near in recent[max(text_words[seed] - _LOOK_BACK, 0) : text_words[seed]]:
            if near >= 0:
                hyp_gap, text_gap = h - hyp_at[hyp_words[near]], t - text_at[text_words[near]]
                common = min(hyp_gap, text_gap)
                gain = min(common, _SEED) - 0.4 * abs(hyp_gap - text_gap) - 0.1 * max(common - _SEED, 0)
                if score[near] + gain > best:
                    best, predecessor[seed] = score[near] + gain, near
        score[seed] = best
    return predecessor


def anchors(hyp: Sequence[str], text: Sequence[str]) -> list[tuple[int, int]]:
    """Return the anchors as increasing pairs of (index in the hypothesis, index in the text). No word may be empty.

    >>> anchors(["the", "quick", "round", "fox", "jumps", "over"], ["the", "quick", "brown", "fox", "jumps", "over"])
    [(0, 0), (3, 3), (4, 4)]
    """
    hyp_at, text_at = (list(itertools.accumulate(map(len, each), initial=0)) for each in (hyp, text))
    hyp_letters, text_letters, positions = "".join(hyp), "".join(text), defaultdict(list)
    for word, at in enumerate(text_at[:-1]):
        positions[text_letters[at : at + _SEED]].append(word)
    seeds = [hyp_letters[at : at + _SEED] for at in hyp_at[:-1]]
    counts, partners, times, so_far = [], [], Counter(seeds), Counter[str]()
    for seed in seeds:
        found = positions.get(seed, []) if len(seed) == _SEED else []
        if len(found) > _MAX_SEEDS:
            first = so_far[seed] * len(found) // times[seed] - _MAX_SEEDS // 2
            first, so_far[seed] = min(max(first, 0), len(found) - _MAX_SEEDS), so_far[seed] + 1
            found = found[first : first + _MAX_SEEDS]
        counts.append(len(found))
        partners += found
    hyp_words, text_words = np.repeat(np.arange(len(hyp) + 1), [*counts, 1]), np.array([*partners, len(text)])
    predecessor = _best_chain(hyp_words, text_words, np.array(hyp_at), np.array(text_at))
    chain, link = [], predecessor[-1]
    while link >= 0:
        chain.append(link)
        link = predecessor[link]
    in_hyp, in_text = hyp_words[chain[::-1]], text_words[chain[::-1]]
    # Drop an isolated seed in a stretch that one side lacks: it is a chance match with a word of another sentence.
    offsets = np.array(hyp_at)[in_hyp] - np.array(text_at)[in_text]
    gaps = np.abs(np.diff(offsets, prepend=0, append=hyp_at[-1] - text_at[-1]))
    kept = (np.maximum(gaps[:-1], gaps[1:]) <= _JUMP) | (np.minimum(gaps[:-1], gaps[1:]) < _SEED)
    return list(zip(in_hyp[kept].tolist(), in_text[kept].tolist(), strict=True))
