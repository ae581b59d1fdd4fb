"""How well scores fit 0/1 labels. A label of -1 means none, and its row is left out."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Array

USUAL_LABEL = "label"
NO_LABEL, NOT_A_LABEL = -1, -2
_CLIP = 1e-7  # float32 rounds a confident score to 0 or 1, whose loss would be infinite
_BLOCK = 1 << 16
_SPELLINGS = {
    1: r"\+?1([.,]0*)?|true|yes",
    0: r"-?0([.,]0*)?|false|no",
    NO_LABEL: r"null|nan|",
}


def parse_labels(column: pa.Array) -> Array:
    """int8: 1, 0, NO_LABEL or NOT_A_LABEL."""
    column = getattr(column, "storage", column)
    try:
        encoded = pc.dictionary_encode(column.cast(pa.string()).fill_null(""))
    except pa.ArrowException:  # lists, or bytes that are not text
        return np.full(len(column), NOT_A_LABEL, np.int8)
    meanings = np.full(len(encoded.dictionary), NOT_A_LABEL, np.int8)
    for label, spelling in _SPELLINGS.items():
        matches = pc.match_substring_regex(encoded.dictionary, rf'(?i)^"?[\s\pZ]*({spelling})[\s\pZ]*"?$')
        meanings[np.asarray(matches)] = label
    return meanings.take(np.asarray(encoded.indices))


def label_problem(column: pa.Array, row: int) -> str:
    return f"{shown(str(getattr(column, 'storage', column)[row]))} is not a label, which is 0, 1 or empty"


def auc_of_classes(positives: Array, negatives: Array) -> float | None:
    """The chance that a positive outscores a negative, ties counting half. Sorts both in place."""
    if not len(positives) or not len(negatives):
        return None
    positives.sort()
    negatives.sort()
    twice_wins = 0
    for start in range(0, len(positives), _BLOCK):
        block = positives[start : start + _BLOCK]
        twice_wins += int(negatives.searchsorted(block, "left").sum() + negatives.searchsorted(block, "right").sum())
    return twice_wins / (2 * len(positives) * len(negatives))


def log_loss_of_classes(positives: Array, negatives: Array) -> float | None:
    """None unless every score is a probability."""
    total, count = 0.0, len(positives) + len(negatives)
    for scores, positive in ((positives, True), (negatives, False)):
        for start in range(0, len(scores), _BLOCK):
            block = scores[start : start + _BLOCK].astype(np.float64)
            if block.min() < 0 or block.max() > 1:
                return None
            total -= float(np.log(np.clip(block if positive else 1 - block, _CLIP, 1 - _CLIP)).sum())
    return total / count if count else None


def auc(labels: Array, scores: Array) -> float | None:
    return auc_of_classes(scores[labels == 1], scores[labels == 0])


def log_loss(labels: Array, scores: Array) -> float | None:
    return log_loss_of_classes(scores[labels == 1], scores[labels == 0])
