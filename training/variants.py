"""Makes pairs from frames and from other pairs, for the kinds of difference that data lacks."""

import random
import re
import string
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from benchmarks.datasets import Pair

FRAMES = Path(__file__).parent / "data/frames"
Family = list[list[str]]  # meanings that look alike, each in several wordings

_KINDS = "major,main,new,private,public,famous,active,small,foreign,closed".split(",")
_MANNERS = (
    "in bulk,automatically,on my phone,for someone else,permanently,temporarily,offline,by post,"
    "for free,again,from abroad,by hand,for the whole team,in advance,anonymously"
).split(",")
_PLACES = "peru kenya ontario bavaria oregon congo nepal yukon sicily senegal vermont".split()
_SERVICES = "a visa,a permit,a repair,shipping,a transfer,a passport,an upgrade,a return".split(",")
_NAME_ENDINGS = "city,river,county,island,pro,mini,plus,max,junior,airport,bay,lite,state".split(
    ","
)
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}\b")
_OWNER = re.compile(r"\b(?:your|my|our)\b")


def read_families(path: Path) -> list[Family]:
    blocks = path.read_text(encoding="utf-8").strip().split("\n\n")
    return [[line.split(" | ") for line in block.strip().splitlines()] for block in blocks]


@cache
def _lines(name: str) -> list[str]:
    return (FRAMES / f"{name}.txt").read_text(encoding="utf-8").splitlines()


def _filled(frames: Family, **slots: str) -> Family:
    return [[frame.format(**slots) for frame in meaning] for meaning in frames]


def about_a_subject(rng: random.Random) -> Family:
    """Questions about a table, which use the same few words to ask different things."""
    things, groups, names, places, measures, links = rng.choice(_lines("subjects")).split(" | ")
    first, second = (measure.split(", ") for measure in rng.sample(measures.split("; "), 2))
    slots = {
        "x xs": things.split(),
        "g gs": groups.split(),
        "name name2": rng.sample(names.split("; "), 2),
        "place place2": rng.sample(places.split("; "), 2),
        "a least most adj": first,
        "b b_least b_most b_adj": second,
        "rel rels": links.split(", "),
        "kind": [rng.choice(_KINDS)],
    }
    return _filled(
        rng.choice(read_families(FRAMES / "about_subjects.txt")),
        **{
            k: v
            for keys, values in slots.items()
            for k, v in zip(keys.split(), values, strict=True)
        },
    )


def narrowed(rng: random.Random) -> Family:
    """Questions that one more word turns into others."""
    frames = rng.choice(read_families(FRAMES / "narrowing.txt"))
    return _filled(frames, p=rng.choice(_PLACES), t=rng.choice(_SERVICES))


def about_a_task(task: str, rng: random.Random) -> Family:
    """How to do something, beside what it costs, how long it takes, who may, and so on."""
    (frames,) = read_families(FRAMES / "about_tasks.txt")
    chosen = [frames[0], frames[1], *rng.sample(frames[2:], 3)]
    return _filled([rng.sample(f, 3) for f in chosen], do=task, how=rng.choice(_MANNERS))


def with_background(pair: Pair, rng: random.Random) -> Pair:
    """An idle sentence changes nothing. A condition does, unless both questions state it."""
    add = partial(_with_remark, rng=rng)
    idle, other_idle = rng.sample(_lines("idle"), 2)
    condition, other_condition = rng.sample(_lines("conditions"), 2)
    a, b, same = pair
    choices = {
        Pair(a, add(idle, b), same): 10,
        Pair(add(other_idle, a), add(idle, b), same): 1,
        Pair(add(idle, a), add(idle, b), same): 1,
        Pair(add(condition, a), add(condition, b), same): 2,
    }
    if same:
        choices[Pair(a, add(condition, b), False)] = 7
        choices[Pair(add(rng.choice([idle, other_condition]), a), add(condition, b), False)] = 2
    return rng.choices(list(choices), list(choices.values()))[0]


def with_an_occasion(pair: Pair, rng: random.Random) -> Pair:
    """What the asker is doing gives an open question its subject, and is idle beside any other."""
    occasion, *questions = rng.choice(_lines("occasions")).split(" | ")
    question = rng.choice(questions)
    choices = {
        Pair(question, _with_remark(occasion, question, rng), False): 5,
        Pair(question, _with_remark(rng.choice(_lines("idle")), question, rng), True): 2,
        pair._replace(b=_with_remark(occasion, pair.b, rng)): 3,
    }
    return rng.choices(list(choices), list(choices.values()))[0]


def with_a_telling_remark(pair: Pair, rng: random.Random) -> Pair:
    """It sounds like small talk, but names a product or takes the question back."""
    if rng.random() < 0.25:
        return Pair(pair.a, f"{pair.b.rstrip('?.')}? {rng.choice(_lines('corrections'))}", False)
    remark = rng.choice(_lines("mentions")).format(name=rng.choice(_lines("products")))
    return Pair(pair.a, _with_remark(remark, pair.b, rng), False)


def _with_remark(remark: str, question: str, rng: random.Random) -> str:
    if remark.endswith(".") and rng.random() < 0.2:
        return f"{question.rstrip('?.')}? {remark}"
    return f"{remark} {question}"


def with_a_slip(text: str, rng: random.Random) -> str:
    """The question with a letter dropped, doubled, swapped or replaced, or without its articles."""
    words = text.split()
    places = [i for i, word in enumerate(words) if len(word) > 3 and word.isalpha()]
    if not places or rng.random() < 0.25:
        return " ".join(word for word in words if word not in ("a", "an", "the"))
    word = words[place := rng.choice(places)]
    cut = rng.randrange(1, len(word) - 1)
    this, following = word[cut], word[cut + 1]
    other = rng.choice(string.ascii_lowercase)
    slip = rng.choice([following, this * 2 + following, following + this, other + following])
    words[place] = word[:cut] + slip + word[cut + 2 :]
    return " ".join(words)


def names_in(text: str) -> list[str]:
    return _NAME.findall(text)


def with_another_name(pair: Pair, names: Sequence[str], rng: random.Random) -> Pair:
    """A trap made of a paraphrase. The model reads lower case, so only the words tell."""
    name = rng.choice(names_in(pair.b))
    longer = f"{name} {rng.choice(_NAME_ENDINGS)}"
    other = rng.choice([longer, *(n for n in rng.sample(names, 2) if n != name)])
    return Pair(pair.a, pair.b.replace(name, other), False)


def with_another_owner(text: str, rng: random.Random) -> Pair | None:
    other = _OWNER.sub(rng.choice(["their", "his", "her"]), text)
    return Pair(text, other, False) if other != text else None
