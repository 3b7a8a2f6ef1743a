"""Small random changes to text, to JSON data and to bytes."""

import copy
import re
from contextlib import contextmanager

SMALL_NUMBERS = (-2, -1, 0, 1, 2, 3, 4, 5, 7, 8)
LARGE_NUMBERS = (1000, 65537, 2**31 - 1, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63))
_ODD_VALUES = (
    None,
    True,
    0.5,
    float("nan"),
    float("inf"),
    2**64,
    10**400,
    "",
    "x",
    "\0",
    "\ud800",
    [],
    {},
    [[]],
    [None],
)
_TOKEN = re.compile(r'"[^"\n]*"|[\w.]+|\s+|//|[<>=!+]=|->|.')
_OPERATORS = ("+", "-", "*", "//", "%", "<", "<=", ">", "==", "and", "or", "&", ">>", "/", "**")


@contextmanager
def showing(mutant):
    """Adds the input to the report of a fault."""
    try:
        yield
    except Exception as error:
        error.add_note(ascii(mutant).replace("\\n", "\n")[:6000])
        raise


def some_number(random):
    return random.choice(LARGE_NUMBERS if random.random() < 0.2 else SMALL_NUMBERS)


def mutated_text(random, text, words):
    """Mostly a token gives way to one of its kind, so that the result gets past the first checks."""
    if random.random() < 0.2:
        return "".join(_mutated_list(random, text.splitlines(keepends=True)))
    tokens = _TOKEN.findall(text)
    place = random.choice([at for at, token in enumerate(tokens) if token.strip(" \n()[],:=")] or [0])
    token = tokens[place]
    if random.random() < 0.1:
        return "".join(_mutated_list(random, tokens))
    if random.random() < 0.2:
        tokens[place] = random.choice(words).replace("$", token)
    elif token in _OPERATORS:
        tokens[place] = random.choice(_OPERATORS)
    elif token.isdigit():
        tokens[place] = str(some_number(random))
    else:
        tokens[place] = random.choice([each for each in tokens if each[0] == token[0] or random.random() < 0.05])
    return "".join(tokens)


def _mutated_list(random, items):
    first, second = random.randrange(len(items)), random.randrange(len(items))
    match random.randrange(3):
        case 0:
            del items[first]
        case 1:
            items.insert(second, copy.deepcopy(items[first]))
        case _:
            items[first], items[second] = items[second], items[first]
    return items


def _places(data):
    keys = range(len(data)) if isinstance(data, list) else data if isinstance(data, dict) else ()
    return [place for key in keys for place in ((data, key), *_places(data[key]))]


def mutated_json(random, data):
    data = copy.deepcopy(data)
    places = _places(data)
    numbers = [(owner, key) for owner, key in places if type(owner[key]) is int and key != "version"]
    owner, key = random.choice(random.choice([places, numbers or places]))
    value, others = owner[key], [parent[each] for parent, each in places]
    match random.randrange(8):
        case 0:
            del owner[key]
        case 1:
            owner[key] = copy.deepcopy(random.choice(_ODD_VALUES))
        case 2:
            owner[key] = copy.deepcopy(random.choice(others))
        case _ if type(value) is int or value is None:
            owner[key] = some_number(random)
        case 3 | 4 | 5 if isinstance(value, list) and value:
            _mutated_list(random, value)
        case _:
            owner[key] = copy.deepcopy(random.choice([each for each in others if type(each) is type(value)]))
    return data


def mutated_bytes(random, data):
    """Headers and indexes lie at the ends, so those get more than their share."""
    near = random.randrange(min(64, len(data)))
    place = random.choice([near, len(data) - 1 - near, *[random.randrange(len(data))] * 3])
    flipped, noise = bytes([data[place] ^ 1 << random.randrange(8)]), random.randbytes(random.randint(1, 8))
    new, replaced = random.choice([*[(flipped, 1)] * 4, (noise, len(noise)), (noise, 0), (b"", 1), (b"", len(data))])
    return data[:place] + new + data[place + replaced :]
