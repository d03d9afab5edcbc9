"""The scores by their definitions, sharing no code with the product."""

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve


def all_pairs(embeddings, labels):
    first, second = np.triu_indices(len(labels), 1)
    return (embeddings @ embeddings.T)[first, second], labels[first] == labels[second]


def rates(cosines, same, powers):
    far, tar, _ = roc_curve(same, cosines, drop_intermediate=False)
    tars = {f"tar_at_far_1e-{n}": tar[far <= 1 / 10**n].max() for n in powers}
    return {"auc": roc_auc_score(same, cosines), **tars}


def thresholds(cosines, same, powers):
    """Halfway between the best impostor that must be refused and the next score above it."""
    found = {}
    for n in powers:
        refused = np.sort(cosines[~same])[::-1][np.count_nonzero(~same) // 10**n]
        above = cosines[cosines > refused]
        found[f"threshold_at_far_1e-{n}"] = (refused + above.min()) / 2 if len(above) else refused
    return found


def retrieval(embeddings, labels):
    rows = []
    for query, label in enumerate(labels):
        others = np.delete(np.arange(len(labels)), query)
        own = labels[others] == label
        hits = own[np.lexsort((own, -embeddings[others] @ embeddings[query]))]
        if r := own.sum():
            precisions = [hits[: k + 1].mean() for k in range(r) if hits[k]]
            rows.append([hits[0], hits[:5].any(), sum(precisions) / r])
    return dict(zip(("rank1", "rank5", "map_at_r"), np.mean(rows, axis=0), strict=True))
