"""Members in any order, at a cost that is linear in their number.

llguidance gives a rule one 64-bit parameter, and expands it only for the values that a text reaches. Here it
holds a bit for each member that has been written. Where there are more members than bits it only counts them,
and `backends/unique_keys.py` keeps them distinct. xgrammar has no parameters, so it gets a rule for each set of
written members, if there are few.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce

from thinkgate.grammar.ir.expressions import MAX_REPEATS
from thinkgate.grammar.ir.rules import Many, Rule, Symbols, Unordered

_PARAMETER_BITS = 64
_MAX_EXPANDED_RULES = 512
_ALWAYS, _NEVER = "ge(_, 0)", "lt(_, 0)"

Condition = str | None
"""On the parameter, in Lark. None always holds."""


def simplified(members: Unordered) -> list[Symbols]:
    """Alternatives for `members`: plain rules where there is no order to choose."""
    required, others, separator = members.required, members.others, members.separator
    min_extra, max_extra = max(members.min_extra, not required), members.max_extra
    if min_extra > (MAX_REPEATS if max_extra is None else max_extra):
        return []
    if max_extra == 0:
        members.optional, members.others = [], Rule()
    if not required and not members.optional:
        later = Many(Rule([(*separator, others)]), min_extra - 1, max_extra and max_extra - 1)
        return [(others, *[later] * (max_extra != 1), *members.close)]
    has_extras = members.optional or members.others.alternatives
    if not has_extras and (members.keeps_order or len(required) == 1):
        symbols = [symbol for member in required for symbol in (*separator, member)]
        return [] if min_extra else [(*symbols[len(separator) :], *members.close)]
    return [(members,)]


@dataclass(frozen=True)
class Field:
    """Some bits of the parameter: a flag for each member, or one counter."""

    start: int
    width: int
    is_counter: bool

    def __str__(self) -> str:
        return f"[{self.start}:{self.start + self.width}]"

    def holds(self, count: int) -> str:
        """The condition that it stands for so many members."""
        return f"{'eq' if self.is_counter else 'bit_count_eq'}({self}, {count})"


@dataclass(frozen=True)
class Layout:
    required: Field
    optional: Field | None
    """None where the flags do not fit."""
    extra: Field | None
    """Counts the members that are not required, where anything depends on their number."""
    max_extra: int | None
    is_exact: bool
    """The rules alone keep the required and optional members from coming twice."""


def layout(members: Unordered) -> Layout:
    required, optional = len(members.required), len(members.optional)
    max_extra = members.max_extra
    counter = max(members.min_extra, max_extra or 0).bit_length()
    needed = (required.bit_length() if members.keeps_order else required) + optional + counter
    is_exact = needed <= _PARAMETER_BITS
    if not is_exact and not members.others.alternatives:
        max_extra = optional if max_extra is None else min(max_extra, optional)
        counter = max(members.min_extra, max_extra).bit_length()
    counts = members.keeps_order or required + counter > _PARAMETER_BITS
    first = Field(0, required.bit_length() if counts else required, counts)
    extra = Field(first.width, counter, True) if counter else None
    flags = Field(first.width + counter, optional, False)
    return Layout(
        first, flags if flags.start + optional <= _PARAMETER_BITS else None, extra, max_extra, is_exact
    )


def parametric_rules(
    members: Unordered, write: Callable[[Symbols], str], any_of: Callable[..., str], name: str
) -> str:
    """Lark in which `name` is a member and all that follows. `any_of` names a choice among some rules."""
    fields, after, counting = layout(members), f"{name}_after", f"{name}_count"
    flags, extra, num_required = fields.optional, fields.extra, len(members.required)
    room = f"lt({extra}, {fields.max_extra})" if extra and fields.max_extra is not None else None
    counted = f"{after}::incr({extra})" if extra else f"{after}::_"

    def has(required: int, extras: int) -> Condition:
        enough = f"ge({extra}, {extras})" if extras > 0 else None
        return _all(fields.required.holds(required) if num_required else None, enough)

    required = _required_options(members, fields.required, write, any_of, after)
    # An alternative can change the parameter only once, so a flag and a count take a rule each.
    extras = [
        (write((member,)), f"{counting if extra else after}::set_bit({bit})", _all(f"bit_clear({bit})", room))
        for bit, member in (enumerate(members.optional, flags.start) if flags else ())
    ]
    unflagged = [members.others] * bool(members.others.alternatives) + ([] if flags else members.optional)
    extras += [(any_of(*unflagged), counted, room)] if unflagged else []
    # No separator may be written unless a member can follow it.
    more = _all(room, None if unflagged else f"not(is_ones({flags}))" if members.optional else _NEVER)
    more = f"or(not({has(num_required, 0)}), {more})" if num_required and more else more
    separator = write(members.separator) if members.separator else ""
    rules = {
        name: [(f"{member} {then}", when) for member, then, when in required + extras],
        after: [(f"{separator} {name}::_", more)],
    }
    if members.close:
        rules[after].append((write(members.close), has(num_required, members.min_extra)))
    else:
        # llguidance misjudges when a rule with a parameter may be empty, so the last member ends the rule.
        last, last_extra = has(num_required - 1, members.min_extra), has(num_required, members.min_extra - 1)
        rules[name] += [(member, _all(when, last)) for member, _, when in required]
        rules[name] += [(member, _all(when, last_extra)) for member, _, when in extras]
    if extra:
        rules[counting] = [(counted, None)]
    # And it takes a rule with no condition for an alias, which loses the change to the parameter.
    return "\n".join(
        f"{rule}::_: " + "\n  | ".join(f"{body} %if {when or _ALWAYS}" for body, when in alternatives)
        for rule, alternatives in rules.items()
    )


def _required_options(
    members: Unordered, field: Field, write: Callable[[Symbols], str], any_of: Callable[..., str], after: str
) -> list[tuple[str, str, Condition]]:
    """Each a member, what follows it, and when it may come."""
    names = [write((member,)) for member in members.required]
    if not field.is_counter:
        return [(name, f"{after}::set_bit({bit})", f"bit_clear({bit})") for bit, name in enumerate(names)]
    if members.keeps_order:
        return [(name, f"{after}::incr({field})", field.holds(index)) for index, name in enumerate(names)]
    return [(any_of(*members.required), f"{after}::incr({field})", f"lt({field}, {len(names)})")]


def _all(*conditions: Condition) -> Condition:
    given = [condition for condition in conditions if condition]
    return reduce("and({}, {})".format, given) if given else None


def expanded(members: Unordered) -> Rule | None:
    """The same texts without a parameter, or None if that takes too many rules."""
    required, optional, min_extra, max_extra = (
        members.required,
        members.optional,
        members.min_extra,
        members.max_extra,
    )
    top = min_extra if max_extra is None else max_extra
    has_others = bool(members.others.alternatives)
    orders = len(required) + 1 if members.keeps_order else 2 ** len(required)
    if orders * 2 ** len(optional) * (top + 1 if has_others else 1) > _MAX_EXPANDED_RULES:
        return None

    waiting: list[tuple[frozenset[Rule], int]] = []

    @cache
    def after(written: frozenset[Rule], extra: int) -> Rule:
        waiting.append((written, extra))
        return Rule()

    def next_members(written: frozenset[Rule], extra: int) -> list[Symbols]:
        due = [member for member in required if member not in written][: 1 if members.keeps_order else None]
        found: list[Symbols] = [(member, after(written | {member}, extra)) for member in due]
        if extra != max_extra:
            more = min(extra + 1, top)
            found += [
                (member, after(written | {member}, more)) for member in optional if member not in written
            ]
            found += [(members.others, after(written, more))] if has_others else []
        return found

    start = Rule(next_members(frozenset(), 0))
    for written, extra in waiting:
        alternatives = after(written, extra).alternatives
        if following := next_members(written, extra):
            alternatives.append((*members.separator, Rule(following)))
        if written.issuperset(required) and extra >= min_extra:
            alternatives.append(members.close)
    return start
