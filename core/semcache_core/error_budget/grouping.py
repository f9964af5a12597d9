"""Finds which of its neighbours' answers a fresh answer says the same as."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from semcache_core.matching.models.agreement import AGREE, Agreement

_GROUPS_TRIED, _ANSWERS_TRIED = 2, 3
_FAR = 0.55  # rewordings are seldom further apart, so the judge is spared
_SURELY_NOT, _SURELY, _AS_GOOD = -2.0, 4.0, 2.0  # log odds


def group_of(
    fresh: str,
    own: str | None,
    neighbours: Sequence[str],
    groups: Mapping[str, str],
    judge: Agreement,
) -> str | None:
    """The group to put it in, if any. `own` is the one that the same text is in already.

    Names sort by age. An answer moves only to an older group, or out of one that it does not
    fit, so that the pieces of a group come together.
    """
    members = defaultdict(list)
    for text in sorted({*neighbours} - {fresh}, key=lambda text: judge.distance(fresh, text)):
        if judge.distance(fresh, text) <= _FAR:
            members[groups[text]].append(text)
    tried = [group for group in list(members)[:_GROUPS_TRIED] if group != own]
    if own and next(iter(members), own) == own:  # its nearest answer is in its own group
        tried = [group for group in tried if group < own]
    odds = {group: _odds(fresh, members[group], judge) for group in tried}
    if not any(value > AGREE for value in odds.values()):
        return own
    if own:
        odds[own] = _odds(fresh, members[own], judge) if members[own] else max(odds.values())
    fitting = [group for group in odds if odds[group] > max(AGREE, max(odds.values()) - _AS_GOOD)]
    return (
        min(fitting) if own else max(fitting, key=Counter(map(groups.get, neighbours)).__getitem__)
    )


def _odds(fresh: str, answers: Sequence[str], judge: Agreement) -> float:
    odds = []
    for answer in answers[:_ANSWERS_TRIED]:
        odds.append(judge.log_odds(*sorted([fresh, answer])))
        if not _SURELY_NOT < fmean(odds) < _SURELY:
            break
    return fmean(odds)
