"""Small random changes to JSON documents and to formulas that mostly keep their structure."""

import ast
import json
import math
from collections import defaultdict
from contextlib import suppress

SMALL = [0, 1, -1, 2, -2, 3, 4, 5, 6, 7, 8, 12, 16, 64]
LARGE = [255, 1025, 65536, 10**6, 2**31 - 1, 2**31, 2**32, 2**53 + 1, 2**62, 2**63 - 1, -(2**63), -(2**31)]
REALS = [0.0, -0.0, 0.5, -0.5, 1.0, 2.0, 1e-3, 1e-30, 5e-324, 1e30, 1e308, -1e308, math.inf, -math.inf, math.nan]
WORDS = ["", " ", "0", "256", "inf", "nan", "é", "²", "a\nb", "\0", "\ud800", "x" * 300, "min", "None", "a.b", "sum"]
FORMULAS = ["batch", "n", "u0", "2*n", "n - 3", "-n", "n*m", "(n + 1)//2", "n % m", "8//n", "min(n, 4)", "max(n, m)"]
ODD = [None, True, False, [], {}, [[]], [None], [{}], {"": 0}, 2**63, 2**64, 10**400, *REALS, *WORDS]


def integer(random):
    return random.choice(SMALL if random.random() < 0.7 else LARGE)


def copy(value):
    return json.loads(json.dumps(value))


def places(document):
    """Each (container, key, name of the nearest field) in a document."""
    found, stack = [], [(document, "")]
    while stack:
        container, name = stack.pop()
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            field = key if isinstance(key, str) else name + "[]"
            found.append((container, key, field))
            if isinstance(value, dict | list):
                stack.append((value, field))
    return found


class JsonMutator:
    """Knows what each field holds in the seeds, and so can put in values that pass the first checks."""

    def __init__(self, seeds, *, text=None, eager=()):
        """`text` changes a string, and the strings in the `eager` fields get most of the changes."""
        self._text, self._eager = text or mutate_formula, eager
        self._values = defaultdict(dict)
        for container, key, field in (place for seed in seeds for place in places([json.loads(seed)])):
            self._values[field][json.dumps(container[key])] = None
        self._values = {field: list(texts) for field, texts in self._values.items()}
        self._fields = [field for field in self._values if not field.endswith("[]")]

    def __call__(self, data, random):
        if random.random() < 0.02:
            return mutate_bytes(data, random)
        root = [json.loads(data)]
        for _ in range(random.choice([1, 1, 1, 2, 2, 4])):
            self._change_one(places(root), random)
            root = root or [None]
        return json.dumps(root[0]).encode()

    def _change_one(self, every, random):
        texts = [(box, key) for box, key, field in every if field in self._eager and isinstance(box[key], str)]
        if texts and random.random() < 0.85:
            container, key = random.choice(texts)
            container[key] = self._text(container[key], random)
            return
        by_field = defaultdict(list)
        for place in every:
            by_field[place[2]].append(place)
        # Choosing the field first gives a rare attribute as many turns as the names of nodes.
        alike = random.choice(list(by_field.values()))
        self._change(*random.choice(alike), alike, random)

    def _change(self, container, key, field, alike, random):
        value, roll = container[key], random.random()
        if roll < 0.1:
            del container[key]
        elif roll < 0.2:
            container[key] = copy(random.choice(ODD))
        elif roll < 0.3:
            other, other_key, _ = random.choice(alike)
            container[key] = copy(other[other_key])
        elif roll < 0.45 and field in self._values:
            container[key] = self._seen(field, random)
        elif roll < 0.52 and type(value) in (int, str):
            # Changing every copy keeps a size or a name consistent, and so gets past the checks that compare them.
            new = self._near(value, random)
            for other, other_key, _ in alike:
                other[other_key] = copy(new) if other[other_key] == value else other[other_key]
        else:
            container[key] = self._near(value, random)

    def _seen(self, field, random):
        return json.loads(random.choice(self._values[field]))

    def _near(self, value, random):
        match value:
            case bool():
                return not value
            case int() if random.random() < 0.85:
                return random.choice([integer(random), integer(random), value + 1, value - 1, 2 * value, -value])
            case float():
                return random.choice([*REALS, -value, value * 1000, value / 1000])
            case str():
                return self._text(value, random)
            case list():
                return mutate_list(value, random, lambda: integer(random))
            case dict():
                field = random.choice(self._fields)
                return value | {field: self._seen(field, random)}
        return random.choice([random.choice(FORMULAS), integer(random), [integer(random)]])


def mutate_list(items, random, new):
    items, at = list(items), random.randint(0, len(items))
    match random.randrange(6):
        case 0:
            random.shuffle(items)
        case 1:
            del items[at:]
        case 2 if items:
            items.insert(at, copy(random.choice(items)))
        case 3 if 0 < len(items) < 9:
            items = copy(items * random.choice([2, 2, 40]))
        case _:
            items.insert(at, new())
    return items


def mutate_bytes(data, random):
    start = random.randint(0, len(data))
    end = start + random.choice([0, 1, 1, 1, 4, 30, len(data)])
    origin = random.randint(0, len(data))
    filling = random.choice([b"", random.randbytes(1), random.randbytes(1), b"\xff" * 9, data[origin : origin + 12]])
    return data[:start] + filling + data[end:]


def formula(random, depth):
    """A well-formed size."""
    if depth <= 0 or random.random() < 0.15:
        return random.choice(["n", "m", "k", "n", str(integer(random)), str(random.randint(1, 9))])
    a, b = formula(random, depth - 1), formula(random, depth - 1)
    form = random.choice(["({} + {})", "({} - {})", "{}*{}", "({})//{}", "({}) % {}", "min({}, {})", "max({}, {})"])
    return form.format(a, b)


def mutate_formula(text, random, fragments=()):
    """Replace a part of a Python expression by another, or by something made of it."""
    parts = []
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        parts = [(n.col_offset, n.end_col_offset) for n in ast.walk(ast.parse(text)) if isinstance(n, ast.expr)]
    start, end = random.choice(parts or [(0, len(text))])
    part, roll = text[start:end], random.random()
    other = random.choice(fragments) if fragments and random.random() < 0.7 else formula(random, random.randint(0, 3))
    if roll < 0.4:
        new = other
    elif roll < 0.5:
        new = text[slice(*random.choice(parts or [(0, 1)]))]
    elif roll < 0.8:
        new = random.choice(_WRAPPERS).replace("@1", part).replace("@2", other)
    elif roll < 0.86 and len(part) < 200:
        wrapper, new = random.choice(_WRAPPERS[:11]), part
        for i in range(random.choice([3, 8, 20, 70, 400])):
            new = wrapper.replace("@2", random.choice([other, f"(s{i} + 1)"])).replace("@1", new)
    elif roll < 0.95:
        new = random.choice([*WORDS, *map(repr, ODD), part.upper(), f" {part} "])
    else:
        new = mutate_bytes(part.encode(errors="replace"), random).decode(errors="replace")
    return (text[:start] + new + text[end:])[:50_000]


_WRAPPERS = [
    *("@1 + @2", "@2 - (@1)", "(@1)*@2", "(@1)//@2", "@2//(@1)", "(@1) % @2", "min(@1, @2)", "max(@2, @1)", "-(@1)"),
    *("[@1]", "@1[@2]", "@1 / @2", "@1 ** @2", "@1 @ @2", "@1 == @2", "@1 >= @2", "@1 in @2", "not @1", "@1, @2"),
    *("@1 and @2", "@1 if @2 else 0", "@1[@2:]", "@1[::@2]", "*@1", "@1(@2)", "@1.shape", "@1.rank", "len(@1)"),
]
