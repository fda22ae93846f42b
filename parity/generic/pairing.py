"""Which of the target's parameters is which of the reference's: by name, else by order and shape."""

import difflib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.generic.parameters import Link, Piece, Slot, kind_of

_FUSED = re.compile(r"in_proj|qkv|c_attn|query_key_value", re.IGNORECASE)
_PROJECTIONS = ("query", "key", "value")
_SYNONYMS = {short: word for word in _PROJECTIONS for short in (word[0], f"w{word[0]}")}
_FILLER = {"proj", "projection", "linear", "lin", "dense", "fc", "w", "to", "layer", "weight"}

# Whether two pieces hold the same values: None if not, else whether one is the other's transpose.
SameValues = Callable[[Piece, Piece], bool | None]


@dataclass(frozen=True)
class Side:
    """A model's state. `calls` has the paths of its modules, in the order in which they first ran."""

    framework: str
    slots: Sequence[Slot]
    calls: Sequence[str] = ()

    def in_call_order(self, pieces: Iterable[Piece]) -> list[Piece]:
        first = {path: number for number, path in reversed(list(enumerate(self.calls)))}

        def when(piece: Piece) -> int:
            owner = _owner(piece.slot.name)
            while owner and owner not in first:  # Its parent uses its weights and does not call it.
                owner = _owner(owner)
            return first.get(owner, 0)

        return sorted(pieces, key=when)


@dataclass(frozen=True)
class Pairing:
    """
    Attributes:
        unplaced: The target's parameters that get no value, and `unused`, the reference's that give none.
        doubtful: The links whose transposition neither shapes nor modules settle.
    """

    links: list[Link]
    unplaced: list[Piece] = field(default_factory=list)
    unused: list[Piece] = field(default_factory=list)
    doubtful: list[Link] = field(default_factory=list)

    @property
    def ambiguous(self) -> list[Link]:
        """The links by order for which another tensor of the same shape would have done too."""
        ordered = [link for link in self.links if link.how == "order"]
        rivals = Counter(_class_of(link.reference) for link in ordered)
        rivals.update(_class_of(piece) for piece in (*self.unplaced, *self.unused))
        return [link for link in ordered if rivals[_class_of(link.reference)] > 1]

    def turning(self, kinds: Iterable[str]) -> "Pairing":
        """With the doubtful matrices of these kinds transposed the other way."""
        turned = {
            link: replace(link, transposed=not link.transposed)
            for link in self.doubtful
            if _without_numbers(link.target.name) in kinds
        }
        links, doubtful = ([turned.get(link, link) for link in each] for each in (self.links, self.doubtful))
        return replace(self, links=links, doubtful=doubtful)


def pairings(
    reference: Side, target: Side, mapping: Mapping[str, str | None], same: SameValues | None = None
) -> Iterator[Pairing]:
    """Every plausible pairing, the likeliest first. Where names settle everything there is one."""
    found: list[Pairing] = []
    # Numbers in a Sequential shift when a port leaves out a dropout, so they may mislead.
    for numbers, by_calls, buffers in itertools.product((True, False), repeat=3):
        pairing = _Matcher(reference, target, same).match(mapping, numbers, by_calls, buffers)
        if not any(_ends(pairing) == _ends(other) for other in found):
            found.append(pairing)
            yield pairing
        if numbers and all(link.how != "order" for link in pairing.links) and not pairing.unplaced:
            break
    kinds = sorted({_without_numbers(link.target.name) for link in found[0].doubtful})
    for count in sorted(range(1, len(kinds) + 1), key=lambda count: count % len(kinds)):  # All, then few.
        for chosen in itertools.combinations(kinds, count):
            yield from (pairing.turning(chosen) for pairing in found)


class _Matcher:
    def __init__(self, reference: Side, target: Side, same: SameValues | None) -> None:
        self._reference, self._target, self._same = reference, target, same
        self._left = _pieces([slot for slot in reference.slots if slot.saved], target.slots)
        self._right = _pieces(target.slots, reference.slots)
        self._tied = [Piece(slot, name) for slot in reference.slots for name in slot.names[1:]]
        self._links: list[Link] = []
        self._doubtful: list[Link] = []

    def match(
        self, mapping: Mapping[str, str | None], numbers: bool, by_calls: bool, buffers: bool
    ) -> Pairing:
        """Whether to trust numbers in names, to order by calls or declarations, and to order buffers too."""
        self._by_mapping(mapping)
        self._by_name(numbers)
        self._by_value()
        if by_calls:
            self._left = self._reference.in_call_order(self._left)
            self._right = self._target.in_call_order(self._right)
        self._follow_weights()
        self._by_order(lambda piece: piece.slot.learned and kind_of(piece.name) == "weight", _class_of)
        self._follow_weights()
        self._by_order(lambda piece: piece.slot.learned or kind_of(piece.name) != "weight", _class_of)
        self._by_order(lambda piece: piece.slot.learned, _form)
        if buffers:
            self._by_order(lambda piece: piece.slot.saved, _class_of)
        self._untied()
        unplaced, unused = (
            [item for item in side if item.slot.learned] for side in (self._right, self._left)
        )
        return Pairing(self._links, unplaced, unused, self._doubtful)

    def _by_mapping(self, mapping: Mapping[str, str | None]) -> None:
        """A key is a parameter of the target, or a module above some. With None, it keeps its own values."""
        for key, value in sorted(mapping.items(), key=lambda item: -len(item[0])):
            if not any(_under(name, key) for slot in self._target.slots for name in slot.names):
                raise InputError(f"--mapping names {key}, which the target has not. Give one of its names.")
            for piece in [piece for piece in self._right if _under(piece.name, key)]:
                wanted = f"{value}{piece.name.removeprefix(key)}"
                fitting = [item for item in self._left + self._tied if _form(item) == _form(piece)]
                partner = next((item for item in fitting if _plain(item.name) == _plain(wanted)), None)
                if value is None:
                    self._right.remove(piece)
                elif partner:
                    self._link(partner, piece, "mapping")
                elif piece.name == key:
                    raise InputError(f"--mapping: the reference has no {value} with the shape of {key}.")

    def _by_name(self, numbers: bool) -> None:
        """Equal names, then those of which one ends the other, as when one model wraps the other."""
        for whole in (True, False):
            endings: dict[str, list[Piece]] = defaultdict(list)
            names: dict[str, list[Piece]] = defaultdict(list)
            for piece in self._left:
                for name in _names(piece, numbers):
                    names[name].append(piece)
                    for ending in [] if whole else _endings(name):
                        endings[ending].append(piece)
            claims = []
            for piece in self._right:
                own = _names(piece, numbers)
                found = [item for name in own for item in names[name] + endings[name]]
                found += (
                    [] if whole else [item for name in own for end in _endings(name) for item in names[end]]
                )
                fitting = list(dict.fromkeys(item for item in found if _form(item) == _form(piece)))
                claims += [(fitting[0], piece)] if len(fitting) == 1 or (whole and fitting) else []
            rivals = Counter(partner for partner, _ in claims)
            for partner, piece in claims:
                if rivals[partner] == 1 or (whole and partner in self._left):
                    self._link(partner, piece, "name")

    def _by_value(self) -> None:
        for piece in list(self._right) if self._same else ():
            fitting = [item for item in self._left if _form(item) == _form(piece)]
            equal = [item for item in fitting if self._same and self._same(item, piece) is not None]
            if len(equal) == 1:
                self._link(equal[0], piece, "value")

    def _follow_weights(self) -> None:
        """A bias, or a running statistic, goes where its module's weight went."""
        weights = {(_owner(link.reference.name), _owner(link.target.name)): link for link in self._links}
        for (left, right), link in weights.items():
            lefts, rights = (
                [piece for piece in side if _owner(piece.name) == owner and kind_of(piece.name) != "weight"]
                for side, owner in ((self._left, left), (self._right, right))
            )
            for ours, theirs in _grouped(lefts, rights, _class_of):
                if len(ours) == len(theirs) == 1:
                    self._link(ours[0], theirs[0], link.how)

    def _by_order(self, chosen: Callable[[Piece], bool], key: Callable[[Piece], Hashable]) -> None:
        left, right = ([piece for piece in side if chosen(piece)] for side in (self._left, self._right))
        pairs: list[tuple[Piece, Piece]] = []
        for ours, theirs in _grouped(left, right, key):
            pairs += zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
        # Where one model has more of a shape, the shapes around them say which have no partner.
        settled = {partner for partner, _ in pairs}
        aligner = difflib.SequenceMatcher(None, [*map(key, left)], [*map(key, right)], autojunk=False)
        for start, other, count in aligner.get_matching_blocks():
            block = zip(left[start : start + count], right[other : other + count], strict=True)
            pairs += [pair for pair in block if pair[0] not in settled]
        for partner, piece in _mended_by_words(pairs):
            self._link(partner, piece, "order")

    def _untied(self) -> None:
        """A target may hold a copy where the reference ties two names to one tensor."""
        for piece in [piece for piece in self._right if piece.slot.learned]:
            fitting = [item for item in self._tied if _form(item) == _form(piece)]
            named = [item for item in fitting if _plain(item.name) == _plain(piece.name)]
            if len(found := named or fitting) == 1:
                self._tied.remove(found[0])
                self._link(found[0], piece, "name" if named else "order")

    def _link(self, partner: Piece, piece: Piece, how: str) -> None:
        transposed, certain = self._transposition(partner, piece, how)
        self._links.append(link := Link(partner, piece, how, transposed))
        self._doubtful += [] if certain else [link]
        self._left = [item for item in self._left if item != partner]
        self._right.remove(piece)

    def _transposition(self, partner: Piece, piece: Piece, how: str) -> tuple[bool, bool]:
        """Whether one is the other's transpose, and whether that is certain."""
        if len(piece.shape) != 2 or len(partner.shape) != 2 or 1 in piece.shape:
            return False, True
        if piece.shape[0] != piece.shape[1]:
            return piece.shape != partner.shape, True
        layouts = partner.slot.transposed, piece.slot.transposed
        if None not in layouts:
            return layouts[0] != layouts[1], True
        if self._same and (found := self._same(partner, piece)) is not None:
            return found, True
        if self._reference.framework == self._target.framework and how == "name" and layouts[0] is layouts[1]:
            return False, True  # As `load_state_dict` would have it.
        return layouts.count(None) == 1 and False in layouts, False  # A bare matrix is mostly used as x @ W.


def _pieces(slots: Sequence[Slot], others: Sequence[Slot]) -> list[Piece]:
    """A fused projection is cut in three where the other model fuses none."""
    fuses = any(_is_fused(slot) and len(slot.shape) == 2 for slot in others)
    names, pieces = {slot.name for slot in others}, []
    for slot in slots:
        if fuses or not _is_fused(slot) or slot.name in names:
            pieces.append(Piece(slot, slot.name))
        else:
            stem = re.sub(rf"\w*({_FUSED.pattern}).*", "", slot.name, flags=re.IGNORECASE)
            last = kind_of(slot.name)
            pieces += [Piece(slot, f"{stem}{word}.{last}", part) for part, word in enumerate(_PROJECTIONS)]
    return pieces


def _is_fused(slot: Slot) -> bool:
    shape = sorted(slot.shape)
    thrice = (len(shape) == 1 and shape[0] % 3 == 0) or (len(shape) == 2 and shape[1] == 3 * shape[0])
    return slot.learned and thrice and bool(_FUSED.search(slot.name))


def _mended_by_words(pairs: Sequence[tuple[Piece, Piece]]) -> Iterator[tuple[Piece, Piece]]:
    """Among one module's children of one shape, `k_proj` is `key`, whatever the order."""
    siblings: dict[Hashable, list[tuple[Piece, Piece]]] = defaultdict(list)
    for pair in pairs:
        siblings[_owner(_short(pair[0].name)), _form(pair[0])].append(pair)
    for group in siblings.values():
        left, right = (list(side) for side in zip(*group, strict=True))
        for ours, theirs in _grouped(list(left), list(right), _gist):
            if _gist(ours[0]) and len(ours) == len(theirs) == 1:
                left.remove(ours[0])
                right.remove(theirs[0])
                yield ours[0], theirs[0]
        yield from zip(left, right, strict=True)


def _grouped(
    left: Sequence[Piece], right: Sequence[Piece], key: Callable[[Piece], Hashable]
) -> list[tuple[list[Piece], list[Piece]]]:
    """For each key on the left, the pieces of either side that have it."""
    groups: dict[Hashable, tuple[list[Piece], list[Piece]]] = defaultdict(lambda: ([], []))
    for side, pieces in enumerate((left, right)):
        for piece in pieces:
            groups[key(piece)][side].append(piece)
    return [group for group in groups.values() if group[0]]


def _gist(piece: Piece) -> tuple[str, ...]:
    words = re.findall(r"[a-z]+", _short(piece.name).rpartition(".")[2].lower())
    return tuple(_SYNONYMS.get(word, word) for word in words if word not in _FILLER)


def _form(piece: Piece) -> tuple[int, ...]:
    """The shape, as far as two frameworks agree on it."""
    shape = tuple(size for size in piece.shape if size != 1)
    return tuple(sorted(shape)) if len(piece.shape) == 2 else shape


def _class_of(piece: Piece) -> Hashable:
    return _form(piece), kind_of(piece.name), piece.slot.learned


def _names(piece: Piece, numbers: bool) -> list[str]:
    names = [piece.name] if piece.part is not None else piece.slot.names
    return [_plain(name) for name in names if numbers or not _owner(name).rpartition(".")[2].isdecimal()]


def _plain(name: str) -> str:
    """Without `torch.compile`'s wrapper, and with Paddle's names for a batch norm's statistics."""
    return name.replace("_orig_mod.", "").replace("running_mean", "_mean").replace("running_var", "_variance")


def _endings(name: str) -> list[str]:
    """All but the last part alone, which says nothing."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts) - 1)]


def _ends(pairing: Pairing) -> set[tuple[Piece, Piece]]:
    return {(link.reference, link.target) for link in pairing.links}


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _short(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")


def _under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", f".{name}")
