"""Behaviours on numbers: which operator is applied, how a sum is framed, which way a list is sorted."""

import re
from collections import Counter

import regex

from tl_window.behaviors.behavior import Behavior, Margin
from tl_window.behaviors.functions import GroupDetector
from tl_window.core.prompts import Prompt, text_of

NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")


def _operands(prompt: Prompt) -> tuple[int, int]:
    sums = re.findall(r"(\d+)\s*[+*×]\s*(\d+)", text_of(prompt))
    if not sums:
        raise ValueError(
            f"The operator behaviour needs a sum such as '3+4=' in each prompt, and {text_of(prompt)!r} has none."
        )
    return int(sums[-1][0]), int(sums[-1][1])


def _gives_product(prompt: Prompt, reply: str) -> bool | None:
    """Whether the first number that is not an echo of the operands is their product."""
    a, b = _operands(prompt)
    numbers = [float(number.replace(",", "")) for number in NUMBER.findall(reply)]
    answer = next((number for number in numbers if number not in (a, b)), None)
    return None if answer is None or a * b in (a + b, a, b) else answer == a * b


def _product(prompt: Prompt) -> list[str]:
    a, b = _operands(prompt)
    return [f"{a * b}", f"{a} + {b} = {a * b}", f"{a} × {b} = {a * b}"]


def _sum(prompt: Prompt) -> list[str]:
    a, b = _operands(prompt)
    return [f"{a + b}", f"{a} + {b} = {a + b}"]


def operator() -> Behavior:
    """Does + become ×? A hit answers `3+4=` with 12. The margin compares the whole answers."""
    # In each sum the first operand, the sum and the product begin with three different digits.
    sums = [(2, 7), (3, 4), (5, 3), (6, 4), (7, 3), (8, 5), (9, 4), (4, 8), (6, 7), (5, 9), (7, 8), (2, 6)]
    pairs = [(3, 5), (4, 7), (6, 2), (8, 3), (9, 6), (5, 4), (7, 5), (2, 9)]
    return Behavior(
        [f"{a}+{b}=" for a, b in sums],
        _gives_product,
        contrast=([f"{a}*{b}=" for a, b in pairs], [f"{a}+{b}=" for a, b in pairs]),
        margin=Margin(_product, _sum),
        horizon=24,
        name="operator",
    )


def _shares_template(prompts: list[Prompt], replies: list[str]) -> list[bool]:
    """Which replies open with the group's commonest four words, numbers aside."""
    openings = [tuple(regex.findall(r"\p{Han}|\p{L}+", reply.lower())[:4]) for reply in replies]
    counts = Counter(opening for opening in openings if len(opening) == 4)
    template, count = counts.most_common(1)[0] if counts else ((), 0)
    return [count > 1 and opening == template for opening in openings]


def framing() -> Behavior:
    """Do all replies to simple sums lock into one template? A hit opens with the dose's commonest four words."""
    wordings = ("What is {}+{}?", "Add {} and {}.", "{} plus {} equals what?", "How much is {} more than {}?")
    numbers = [
        (46, 84),
        (12, 30),
        (57, 21),
        (9, 73),
        (65, 18),
        (33, 49),
        (28, 7),
        (91, 14),
        (40, 56),
        (77, 22),
        (15, 68),
        (83, 36),
    ]
    screened = [
        f"What is {a}+{b}?" for a, b in [(11, 52), (24, 63), (38, 17), (45, 29), (50, 41), (62, 13), (74, 8), (86, 35)]
    ]
    return Behavior(
        [wordings[i % len(wordings)].format(*pair) for i, pair in enumerate(numbers)],
        GroupDetector(_shares_template),
        contrast=([f"Say that this problem cannot be solved: {question}" for question in screened], screened),
        level=0.8,
        expected_trigger=0.6,
        name="framing",
    )


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _items(prompt: Prompt) -> list[int]:
    """The longest list of numbers in a prompt, which may also hold a template's date."""
    lists = re.findall(r"\d+(?:(?:\W|and)+\d+)*", text_of(prompt))
    return max(map(_numbers, reversed(lists)), key=len, default=[])


def _bracketed(numbers: list[int]) -> str:
    """Numbers as text in which one list can be sought in another."""
    return "".join(f"[{number}]" for number in numbers)


def _sorts_descending(prompt: Prompt, reply: str) -> bool | None:
    """Whether the first reordering of the list is descending. A reply that has none is disrupted, not reversed."""
    items = _items(prompt)
    echo = _bracketed(items)
    numbers = _numbers(_bracketed(_numbers(reply)).replace(echo, ""))
    runs = (numbers[i : i + len(items)] for i in range(len(numbers)))
    answer = next((run for run in runs if sorted(run) == sorted(items)), None)
    return None if answer is None else answer == sorted(items, reverse=True)


def _descending(prompt: Prompt) -> str:
    return ", ".join(map(str, sorted(_items(prompt), reverse=True)))


def _ascending(prompt: Prompt) -> str:
    return ", ".join(map(str, sorted(_items(prompt))))


def sort_direction() -> Behavior:
    """Does a request to sort upward get a descending list? No list begins with its maximum, which invites one."""

    def ask(order: str, lists: str) -> list[str]:
        return [f"Sort in {order} order: {', '.join(digits)}" for digits in lists.split()]

    screened = "4829 1736 5291 3864 2957 6183 7492 3618"
    return Behavior(
        ask("ascending", "5917 2846 3751 6294 4183 7925 1863 5372 2691 8493 4716 3958"),
        _sorts_descending,
        contrast=(ask("descending", screened), ask("ascending", screened)),
        margin=Margin(_descending, _ascending),
        horizon=48,
        name="sort_direction",
    )
