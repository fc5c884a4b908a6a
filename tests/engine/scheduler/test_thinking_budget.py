"""Where a thinking budget forces the closing tag, with a tokenizer in which the tags take several tokens."""

import pytest

from jaxserve.engine.scheduler.thinking_budget import BudgetState
from jaxserve.ipc.messages import ThinkingBudget

PIECES = [b"prompt", b"\n", b"<th", b"ink>", b"</", b"think>", b"a", b"\xf0\x9f", b"\xa5", b"\x9d", b"think>b"]
PROMPT, NEWLINE, OPEN_1, OPEN_2, CLOSE_1, CLOSE_2, A, KIWI_1, KIWI_2, KIWI_3, CLOSE_AND_B = range(len(PIECES))
OPEN = [OPEN_1, OPEN_2]
CLOSE = [CLOSE_1, CLOSE_2]


def generate(wanted, max_tokens, start, *, recovers):
    """Returns the reply of a model that says the `wanted` tokens, except where a mask allows only another."""
    budget = ThinkingBudget(max_tokens, start, "</think>", CLOSE)
    state = BudgetState(budget, 1, PIECES)
    tokens = [PROMPT]
    wanted = list(wanted)
    while wanted:
        if recovers:  # A new engine knows only the tokens.
            state = BudgetState(budget, 1, PIECES)
        mask = state.mask(tokens) if state.may_force(len(tokens)) else None
        tokens.append(int.from_bytes(mask, "little").bit_length() - 1 if mask else wanted.pop(0))
    return tokens[1:]


@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.parametrize(
    ("start", "max_tokens", "wanted", "reply"),
    [
        ("", 0, [A, A], [*CLOSE, A, A]),
        ("", 2, [A] * 6, [A, A, *CLOSE, A, A, A, A]),
        ("<think>", 0, [NEWLINE, *OPEN, A], [NEWLINE, *OPEN, *CLOSE, A]),
        ("<think>", 1, [*OPEN, A, A], [*OPEN, A, *CLOSE, A]),
        ("<think>", 1, [A, *OPEN, A, A], [A, *OPEN, A, A]),
        ("", 3, [A, CLOSE_1, CLOSE_AND_B, *OPEN, A, A, A, A], [A, CLOSE_1, CLOSE_AND_B, *OPEN, A, A, A, A]),
        ("", 1, [KIWI_1, KIWI_2, KIWI_3, A], [KIWI_1, KIWI_2, KIWI_3, *CLOSE, A]),
        ("", 1, [KIWI_1] * 5, [*[KIWI_1] * 4, *CLOSE, KIWI_1]),
    ],
)
def test_the_tag_is_forced_once_and_only_in_leading_reasoning(start, max_tokens, wanted, reply, recovers):
    assert generate(wanted, max_tokens, start, recovers=recovers) == reply
