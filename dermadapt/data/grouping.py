"""Divides images so that a patient, a lesion or a picture's copies stay on one side."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Rows = NDArray[np.int64]


def group_images(pictures: ArrayLike, *ids: ArrayLike) -> Rows:
    """Number the sets of images that are linked by their picture or by any id (empty if unknown).

    The numbers follow the order of `pictures`' values, so that of the rows has no effect on them.
    """
    picture: Rows = pd.factorize(np.asarray(pictures), sort=True)[0]
    starts, ends = [picture[:0]], [picture[:0]]
    for column in map(np.asarray, ids):
        known = column != ""
        starts.append(picture[known])
        ends.append(pd.Series(picture[known]).groupby(column[known]).transform("first"))
    return components(len(picture), np.concatenate(starts), np.concatenate(ends))[picture]


def components(count: int, starts: Rows, ends: Rows) -> Rows:
    """Number the connected sets of `count` nodes, in the order of their first nodes."""
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def shuffled_ranks(groups: Rows, strata: Rows, seed: int) -> pd.DataFrame:
    """Shuffle the groups within each stratum.

    For each image, gives its group's `rank` in the stratum, the stratum's `count` of groups, and
    the group's `place` when the strata are laid end to end.
    """
    # A group that spans strata counts for the rarest, which can least afford to lose it.
    rarity = np.bincount(strata)[strata]
    images = pd.DataFrame({"group": groups, "stratum": strata, "rarity": rarity})
    table = images.sort_values(["group", "rarity", "stratum"]).drop_duplicates("group")
    table = table.iloc[np.random.default_rng(seed).permutation(len(table))]
    table = table.sort_values("stratum", kind="stable").set_index("group")
    within = table.groupby("stratum")["stratum"]
    ranks = {"rank": within.cumcount(), "count": within.transform("size")}
    return pd.DataFrame({**ranks, "place": np.arange(len(table))}).loc[groups]


def held_out(
    ranks: pd.DataFrame, fraction: float, fold: int | None, folds: int
) -> NDArray[np.bool_]:
    """Mark one fold, or else a fraction of each stratum. A stratum's only group stays in."""
    count = ranks["count"].to_numpy()
    if fold is not None:
        held = ranks["place"].to_numpy() % folds == fold
    else:
        held = ranks["rank"].to_numpy() < np.clip(
            np.round(count * fraction), fraction > 0, count - 1
        )
    marked: NDArray[np.bool_] = held & (count > 1)
    return marked


def first_images(ranks: pd.DataFrame, strata: Rows, limit: int | None) -> NDArray[np.bool_]:
    """Mark at most `limit` images of each stratum, drawn from as many groups as possible."""
    table = pd.DataFrame({"place": ranks["place"].to_numpy(), "stratum": strata})
    table["repeat"] = table.groupby("place").cumcount()
    order = table.sort_values(["repeat", "place"]).groupby("stratum").cumcount().sort_index()
    return np.asarray(order < (len(table) if limit is None else limit))
