"""Defines what one request's reply may consist of. Its parser and its grammar both follow from this."""

from dataclasses import dataclass

from jaxserve.parsers.reasoning import HARMONY, ReasoningFormat, ReasoningState
from jaxserve.parsers.tools.call_format import ToolCallSettings
from jaxserve_client.structured_outputs import OutputConstraint


@dataclass(frozen=True)
class ReplySettings:
    """The reasoning, the tool calls and the constraint of a reply. With none of them, it is plain text."""

    constraint: OutputConstraint | None = None
    tools: ToolCallSettings | None = None
    reasoning: ReasoningFormat | None = None
    reasoning_state: ReasoningState = "answering"
    thinking_budget: int | None = None

    @property
    def needs_parser(self) -> bool:
        return bool(self.tools or self.reasoning)

    @property
    def needs_grammar(self) -> bool:
        if self.constraint or (self.tools and self.tools.constrained):
            return True
        # Without a grammar, such a model could start another message of reasoning when its budget has closed one.
        return self.reasoning is HARMONY and self.thinking_budget is not None

    @property
    def has_exact_text(self) -> bool:
        """Whether the answer follows a regex, a choice or a grammar, for which whitespace counts."""
        if self.tools and self.tools.forced:
            return False
        return self.constraint is not None and self.constraint.kind != "json"

    @property
    def marker_tokens(self) -> tuple[str, ...]:
        """The special tokens that the parser must see, so the detokenizer may not skip them."""
        reasoning_tokens = self.reasoning.marker_tokens if self.reasoning else ()
        tool_tokens = self.tools.format.marker_tokens if self.tools else ()
        return reasoning_tokens + tool_tokens
